-- The CoDel signal for one tenant of a queue that has a `target_wait`.
-- A queue stands when every wait for a whole interval (the target itself) was above the target.
-- Each further interval sheds one more class: 1 bulk, 2 also normal, 3 also interactive.
-- It is kept per tenant, because fairness keeps the least wait of the whole queue low.
--
-- In the tenant's `extra`:
--   above                      since when every wait has been above the target
--   shed, shed_at, shed_until  the level, when it was set, and when calm would have ended it
--   started_at, gap            its last start while backlogged, and the mean time between those
local floor, min, max = math.floor, math.min, math.max

-- A shed class is refused while the wait is above this many targets, so classes return in steps.
local TOLERANCE = { [0] = 0.5, 1, 2 }

local NO_OTHERS = { 0, 0 }

local shedding = {}

-- Each stretch this long with no wait above the target lets one class back.
local function calm_ms(t)
  return max(1000, 4 * t.q.rules.target_wait)
end

local function set_level(ctx, t, level)
  local state = t.extra
  if level > 0 then
    state.shed, state.shed_at, state.shed_until = level, ctx.now, ctx.now + level * calm_ms(t)
  else
    state.shed, state.shed_at, state.shed_until = nil, nil, nil
  end
end

function shedding.reset(t)
  local state = t.extra
  state.shed, state.shed_at, state.shed_until, state.above, state.started_at = nil, nil, nil, nil, nil
end

function shedding.observe_wait(ctx, t, waited)
  local now, state, target = ctx.now, t.extra, t.q.rules.target_wait
  if waited > target then
    state.above = state.above or now - (waited - target)
    local level = min(3, floor((now - state.above) / target))
    if level > 0 and level >= (state.shed or 0) then
      set_level(ctx, t, level)
    end
  else
    state.above = nil
    local calm = state.shed and floor((now - state.shed_at) / calm_ms(t)) or 0
    if calm > 0 then
      set_level(ctx, t, state.shed - calm)
    end
  end
end

function shedding.is_standing(ctx, t)
  return t.extra.above and ctx.now - t.extra.above >= t.q.rules.target_wait
end

function shedding.observe_start(ctx, t)
  local state = t.extra
  if state.started_at then
    local gap = max(0, ctx.now - state.started_at)
    state.gap = state.gap and state.gap + (gap - state.gap) / 16 or gap
  end
  state.started_at = t.queued > 0 and ctx.now or nil
end

local function head_wait(ctx, t)
  if t.listed_oldest == 0 or t.held_until > 0 then
    return 0
  end
  return max(0, ctx.now - t.listed_oldest)
end

-- How long the caller should stay away, if work of this importance is shed.
function shedding.wait(ctx, t, importance)
  local q, state = t.q, t.extra
  local target = q.rules.target_wait
  shedding.observe_wait(ctx, t, head_wait(ctx, t))
  -- A tenant with little waiting is a victim of the wait, not its cause.
  local others = q.extra.others or NO_OTHERS -- On a Cluster: see `fairness/following.lua`.
  local average = (q.queued + others[1]) / max(1, q.waiting_tenants + others[2])
  local is_cause = t.queued > 1 and t.queued >= min(32, average)
  if importance >= (state.shed or 0) or not is_cause or t.listed_held >= t.queued or q.is_paused then
    return nil
  end
  -- The head's wait tells of the past. The backlog tells what the newcomer would wait.
  local wait = max(head_wait(ctx, t), t.queued * (state.gap or 0))
  if wait > target * TOLERANCE[importance] then
    if importance == state.shed - 1 then
      set_level(ctx, t, state.shed)
    end
    return max(target, wait - target)
  end
end

return shedding
