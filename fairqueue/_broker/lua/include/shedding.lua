-- The CoDel signal for one tenant of a queue that has a `target_wait`.
-- A queue stands when every wait for a whole interval (the target itself) was above the target.
-- Each further interval sheds one more class: 1 bulk, 2 also normal, 3 also interactive.
-- It is kept per tenant, because fairness keeps the least wait of the whole queue low.
--@include tenants

-- A shed class is refused while the wait is above this many targets, so classes return in steps.
local TOLERANCE = { [0] = 0.5, 1, 2 }

-- Each stretch this long with no wait above the target lets one class back.
local function calm_ms(t)
  return max(1000, 4 * t.q.rules.target_wait)
end

local function set_level(t, level)
  local state = t.state
  state.shed = level > 0 and level or nil
  state.shed_at, state.shed_until = now, state.shed and now + level * calm_ms(t)
end

local function observe_wait(t, waited)
  local state, target = t.state, t.q.rules.target_wait
  if waited > target then
    state.above = state.above or now - (waited - target)
    local level = min(3, floor((now - state.above) / target))
    if level > 0 and level >= (state.shed or 0) then
      set_level(t, level)
    end
  else
    state.above = nil
    local calm = state.shed and floor((now - state.shed_at) / calm_ms(t)) or 0
    if calm > 0 then
      set_level(t, state.shed - calm)
    end
  end
end

local function head_wait(t)
  return t.view.oldest and not t.state.held_until and max(0, now - t.view.oldest) or 0
end

local function is_standing(t)
  return t.state.above and now - t.state.above >= t.q.rules.target_wait
end

-- Keeps the mean time between the tenant's starts while it is backlogged.
local function observe_start(t)
  local state = t.state
  if state.started_at then
    local gap = now - state.started_at
    state.gap = state.gap and state.gap + (gap - state.gap) / 16 or gap
  end
  state.started_at = state.queued > 0 and now or nil
end

-- How long the caller should stay away, if work of this importance is shed.
local function shed_wait(t, importance)
  local state, queue, target = t.state, t.q.state, t.q.rules.target_wait
  observe_wait(t, head_wait(t))
  -- A tenant with little waiting is a victim of the wait, not its cause.
  local is_cause = state.queued > 1
    and state.queued >= min(32, queue.queued / max(1, queue.waiting_tenants))
  if importance >= (state.shed or 0) or not is_cause or t.view.held > 0 or queue.paused then
    return nil
  end
  -- The head's wait tells of the past. The backlog tells what the newcomer would wait.
  local wait = max(head_wait(t), state.queued * (state.gap or 0))
  if wait > target * TOLERANCE[importance] then
    if importance == state.shed - 1 then
      set_level(t, state.shed)
    end
    return max(target, wait - target)
  end
end
