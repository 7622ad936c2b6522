-- The sorted sets and sums that index the tenants of a queue.
--
-- Every index is a function of a tenant's record: code changes the record, and `place` writes the
-- difference. So nothing that cannot start is ever in a set that a fetch reads.
--
-- A line is the tenants that can start a task. Those whose task is a suspect have one of their own, '!',
-- since not every worker may take that. The main line is ''.
local keys = require('call.keys')
local util = require('call.util')
local tenants = require('records.tenant')
local wake = require('records.wake')
local claims = require('fairness.claims')
local clock = require('fairness.clock')
local members = require('fairness.members')
local newcomers = require('fairness.newcomers')

local call, format, floor, max = redis.call, string.format, math.floor, math.max
local earlier, is_idle, UNLISTED = util.earlier, tenants.is_idle, tenants.UNLISTED

local MANY_TENANTS = 16
local ONLY_SUSPECTS = { ['!'] = true }
local STEADY_LANES = { ['0*'] = true, [tenants.MEMBERS] = true }

local index = {}

-- `none` is the score that stands for "not in the set".
local function list(key, t, score, none)
  if score == none then
    call('ZREM', key, t.id)
  else
    call('ZADD', key, format(score % 1 == 0 and '%d' or '%.17g', score), t.id)
  end
end

local function recount(totals, t, was_member, is_member)
  if was_member then
    totals.count, totals.weight = totals.count - 1, totals.weight - t.listed_weight
    totals.running = totals.running - t.listed_running
  end
  if totals.count <= 0 then
    totals.count, totals.weight, totals.running = 0, 0, 0 -- Rounding errors end here.
  end
  if is_member then
    totals.count, totals.weight = totals.count + 1, totals.weight + t.weight
    totals.running = totals.running + t.running
  end
end

local function refresh_clock(ctx, q)
  if not q.is_clock_fresh or q.main_line.count == 0 then
    clock.advance(ctx, q)
    q.is_clock_fresh = true
  end
end

-- For a tenant that joins a line.
local function lift(ctx, t)
  refresh_clock(ctx, t.q)
  local inherited = t.is_active and 0 or newcomers.admit(t)
  clock.lift(t)
  t.used, t.is_active, t.q.wakes = t.used + inherited, true, true
  if ctx.keys.shard then
    t.extra.inherited = inherited > 0 and inherited or nil
    t.q.extra.has_new_debtors = inherited > 0 or t.q.extra.has_new_debtors
    if not ctx.view then -- Or this call's own worker sees it.
      wake.news(t.q)
    end
  end
end

local function place_in_line(t, line, is_member, rank)
  local q, listed = t.q, t.extra.lines[line]
  local totals = q.extra.lines[line] or { count = 0, weight = 0, running = 0 }
  recount(totals, t, listed and listed.is_member, is_member)
  if (is_member and rank or UNLISTED) ~= (listed and listed.rank or UNLISTED) then
    list(keys.ready(q.key, line), t, is_member and rank or UNLISTED, UNLISTED)
  end
  q.wakes = q.wakes or is_member and not listed
  q.extra.lines[line] = totals.count > 0 and totals or nil
  t.extra.lines[line] = is_member and { is_member = true, rank = rank } or nil
end

-- `lines` is the set of those that it can start a task in, and `rank` its score there.
local function place_in_lines(t, lines, rank)
  local extra, of_queue = t.extra, t.q.extra
  extra.lines, of_queue.lines = extra.lines or {}, of_queue.lines or {}
  for line in pairs(extra.lines) do
    if not (lines and lines[line]) then
      place_in_line(t, line, false)
    end
  end
  for line in pairs(lines or {}) do
    place_in_line(t, line, true, rank)
  end
  extra.lines, of_queue.lines = lines and extra.lines, next(of_queue.lines) and of_queue.lines or nil
end

local function recount_bystanders(t, weight)
  local q = t.q
  q.bystanders = max(0, q.bystanders + (weight > 0 and 1 or 0) - (t.bystander_weight > 0 and 1 or 0))
  q.bystander_weight = q.bystanders > 0 and max(0, q.bystander_weight + weight - t.bystander_weight) or 0
  t.bystander_weight = weight
end

local function place_as_runnable(ctx, t, is_in_main_line, lines)
  local q, is_runnable = t.q, is_in_main_line or lines ~= nil
  if is_in_main_line and not t.is_in_main_line or lines and t.listed_weight == 0 then
    lift(ctx, t)
  end
  t.is_at_share = t.is_at_share and is_runnable
  local rank = t.is_at_share and UNLISTED or floor(clock.rank(t))
  local main_rank = is_in_main_line and rank or UNLISTED
  if main_rank ~= t.listed_rank then
    list(keys.ready(q.key, ''), t, main_rank, UNLISTED)
  end
  recount(q.main_line, t, t.is_in_main_line, is_in_main_line)
  if lines or t.extra.lines then
    place_in_lines(t, lines, rank)
  end
  local share = t.is_at_share and t.running / t.weight or 0
  if share ~= t.listed_share then
    list(keys.of_queue(q.key, 'at-share'), t, share, 0)
    q.at_share = max(0, q.at_share + (share > 0 and 1 or 0) - (t.listed_share > 0 and 1 or 0))
  end
  t.listed_rank, t.listed_share, t.is_in_main_line = main_rank, share, is_in_main_line
  t.listed_weight, t.listed_running = is_runnable and t.weight or 0, t.running
  local bystander_weight = not is_runnable and t.running > 0 and t.weight or 0
  if bystander_weight ~= t.bystander_weight then
    recount_bystanders(t, bystander_weight)
  end
end

-- A tenant with an `alert_age` of its own is in `own-oldest` and not in `oldest`, and in `late-at` too unless
-- that age is "never".
local function place_by_own_age(t, oldest)
  local key, alert, listed = t.q.key, t.extra.alert_age, t.extra.listed_alert
  if not (alert and listed) then
    list(keys.of_queue(key, 'oldest'), t, alert and 0 or oldest, 0)
  end
  list(keys.of_queue(key, 'own-oldest'), t, alert and oldest or 0, 0)
  if (alert or 0) > 0 or (listed or 0) > 0 then
    list(keys.of_queue(key, 'late-at'), t, (alert or 0) > 0 and oldest > 0 and oldest + alert or 0, 0)
  end
end

-- `oldest` and `expiry` are the earliest due time and deadline among the heads of its lanes, or 0.
local function place_head(t, oldest, expiry)
  local q = t.q
  -- Time spent paused, or behind the tenant's own rate, is not lateness.
  oldest = (t.is_paused or oldest == 0) and 0 or max(oldest, t.since)
  local extra = t.extra
  if extra.alert_age or extra.listed_alert then
    if oldest ~= t.listed_oldest or oldest > 0 and extra.alert_age ~= extra.listed_alert then
      place_by_own_age(t, oldest)
    end
    extra.listed_alert = extra.alert_age
  elseif oldest ~= t.listed_oldest then
    list(keys.of_queue(q.key, 'oldest'), t, oldest, 0)
  end
  if expiry ~= t.listed_expiry then
    list(keys.of_queue(q.key, 'expiry'), t, expiry, 0)
  end
  t.listed_oldest, t.listed_expiry = oldest, expiry
end

local function place_timers(t, idle)
  local q, extra = t.q, t.extra
  -- A shed tenant is remembered until its level has lapsed, or an empty moment would let a flood in.
  local timer = t.held_until > 0 and t.held_until or idle and extra.shed_until or 0
  if timer ~= t.listed_timer then
    list(keys.of_queue(q.key, 'timers'), t, timer, 0)
    q.next_timer = earlier(q.next_timer, timer)
  end
  if extra.shed ~= extra.listed_shed then
    list(keys.of_queue(q.key, 'shed'), t, extra.shed or 0, 0)
  end
  t.listed_timer, extra.listed_shed = timer, extra.shed
end

local function place_as_debtor(ctx, t, idle)
  local q = t.q
  if t.is_active and t.queued + t.running == 0 then
    refresh_clock(ctx, q)
    newcomers.note_leaver(t)
    t.is_active = false
  end
  local debt = idle and t.used > max(q.clock, q.lifted) and math.ceil(t.used) or 0
  if debt ~= t.listed_debt then
    list(keys.of_queue(q.key, 'debtors'), t, debt, 0)
    t.listed_debt, q.least_debt = debt, earlier(q.least_debt, debt)
  end
end

local function has_more_to_list(t)
  local extra = t.extra
  return extra.lines or extra.shed or extra.listed_shed or extra.alert_age ~= extra.listed_alert
end

-- The short way, for a tenant that stays in the main line with one lane, as a backlog mostly does.
-- Only its rank and its head can have changed. Returns true if it is such a tenant.
local function place_if_steady(t)
  local name, lane = next(t.lanes)
  if not (name and t.is_in_main_line and t.weight == t.listed_weight and t.listed_share == 0)
    or t.listed_held > 0 or t.is_at_share or t.is_paused or t.is_capped or t.held_until > 0
    or next(t.lanes, name) or #name > 1 and not STEADY_LANES[name]
    or next(t.extra) and has_more_to_list(t) then
    return false
  end
  local q, running, oldest = t.q, t.running, lane.due
  local rank = running == 0 and t.used or clock.rank(t)
  rank = rank - rank % 1
  if rank ~= t.listed_rank then
    call('ZADD', keys.ready(q.key, ''), format('%d', rank), t.id)
    t.listed_rank = rank
  end
  if running ~= t.listed_running then
    q.main_line.running, t.listed_running = q.main_line.running + running - t.listed_running, running
  end
  if oldest ~= t.listed_oldest or oldest < t.since or lane.deadline ~= t.listed_expiry then
    place_head(t, oldest > 0 and oldest or 1, lane.deadline)
  end
  t.is_placed = true
  return true
end

local function place_tenant(ctx, t)
  if place_if_steady(t) then
    return
  end
  local q, can_start = t.q, tenants.can_start(t)
  local oldest, expiry, held, is_in_main_line, lines = 0, 0, 0, false, nil
  for name, lane in pairs(t.lanes) do
    local line = can_start and tenants.line_of(name)
    is_in_main_line = is_in_main_line or line == ''
    lines = line == '!' and ONLY_SUSPECTS or lines
    expiry = earlier(expiry, lane.deadline)
    if tenants.is_held_lane(name) then
      -- Held work has no age, but it can pass `max_wait`.
      held, expiry = held + lane.size, earlier(expiry, q.rules.max_wait and lane.due + q.rules.max_wait)
    else
      oldest = earlier(oldest, max(1, lane.due))
    end
  end
  if t.queued == 0 then
    t.held_until = 0
  end
  local idle = t.queued == 0 and is_idle(t)
  place_as_runnable(ctx, t, is_in_main_line, lines)
  place_head(t, oldest, expiry)
  place_timers(t, idle)
  if t.queued == 0 or t.listed_debt > 0 then
    place_as_debtor(ctx, t, idle)
  end
  local is_waiting = t.queued > 0
  held = (t.is_paused or t.held_until > 0) and t.queued or held
  if held ~= t.listed_held then
    q.held, t.listed_held = max(0, q.held + held - t.listed_held), held
  end
  if is_waiting ~= t.is_waiting then
    q.waiting_tenants, t.is_waiting = max(0, q.waiting_tenants + (is_waiting and 1 or -1)), is_waiting
    if is_waiting and q.waiting_tenants == MANY_TENANTS then
      util.make_quick_to_change(keys.ready(q.key, ''))
      util.make_quick_to_change(keys.of_queue(q.key, 'oldest'))
    end
  end
  t.is_placed = true
end

function index.place(ctx, t)
  if t.team then
    members.place(ctx, t)
  end
  local q = t.q
  if q.rules.kept or q.extra.kept_by or t.extra.claims then
    local was_quiet = not t.is_waiting and t.listed_running == 0
    place_tenant(ctx, t)
    claims.place(ctx, t, was_quiet)
  else
    place_tenant(ctx, t)
  end
end

function index.place_changed(ctx, q)
  local changed = q.changed
  for i = 1, #changed do
    if not changed[i].is_placed then
      index.place(ctx, changed[i])
    end
  end
end

-- Whether a tenant that has been placed needs no record.
function index.is_forgotten(t)
  return is_idle(t) and t.listed_debt == 0 and t.listed_timer == 0
end

-- Forgets some of the idle tenants whose debt the clock has passed. Returns true if there are more.
function index.forget_debtors(ctx, q, most)
  if q.least_debt > 0 and q.least_debt <= q.clock + 1 then
    local key = keys.of_queue(q.key, 'debtors')
    for _, id in ipairs(util.members_up_to(key, q.clock + 1, most)) do
      local t = tenants.load(ctx, q, id)
      call('ZREM', key, id)
      t.listed_debt, t.used = 0, math.min(t.used, q.clock)
      index.place(ctx, t)
    end
    q.least_debt = util.first_score(key)
  end
  return q.least_debt > 0 and q.least_debt <= q.clock + 1
end

return index
