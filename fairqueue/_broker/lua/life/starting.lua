-- Which of a tenant's tasks starts next, and the lease that it starts under.
local rules = require('call.rules')
local member_records = require('records.member')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local workers = require('records.worker')
local allowance = require('limits.allowance')
local charges = require('limits.charges')
local deferral = require('limits.deferral')
local shedding = require('limits.shedding')
local choosing = require('fairness.choosing')
local clock = require('fairness.clock')
local index = require('fairness.index')
local keeping = require('fairness.keeping')
local member_choice = require('fairness.member_choice')
local members = require('fairness.members')
local newcomers = require('fairness.newcomers')
local settings = require('fairness.settings')
local asking = require('flow.asking')
local needs = require('flow.needs')
local route = require('flow.route')
local serving = require('flow.serving')
local strands = require('flow.strands')
local uses = require('flow.uses')
local dropping = require('life.dropping')
local lanes = require('life.lanes')
local runs = require('life.runs')

local byte, sub, max = string.byte, string.sub, math.max

local MOST_VAIN_CHOICES = 8

local starting = {}

local function goes_before(name, lane, other_name, other)
  local priority, other_priority = byte(name), byte(other_name)
  if priority ~= other_priority then
    return priority < other_priority
  end
  return lanes.came_before(lane, other)
end

local function choose_lane(holder, worker)
  local best = next(holder.lanes)
  if best and #best == 1 and not next(holder.lanes, best) then
    return best -- Its only lane is a plain one.
  end
  best = nil
  for name, lane in pairs(holder.lanes) do
    local line = name ~= tenants.MEMBERS and tenants.line_of(name)
    local is_open = line == '' or line and worker.suspects == 0
    if is_open and (not best or goes_before(name, lane, best, holder.lanes[best])) then
      best = name
    end
  end
  return best
end

-- The tenant or the member whose task is next, and that task's lane.
local function choose_holder(ctx, t, worker)
  local lane = choose_lane(t, worker)
  if not (t.extra.has_team or t.team or t.lanes[tenants.MEMBERS]) then
    return t, lane
  end
  local holder = member_choice.next_holder(ctx, t, lane)
  if not holder then
    members.review(ctx, t, 1)
  end
  return holder, holder == t and lane or holder and choose_lane(holder, worker)
end

-- A task that is chosen may have to wait after all, which costs its tenant nothing. So a tenant that has
-- many of those stands aside for a millisecond, or it would be chosen until they had all been seen to.
local function note_vain_choice(ctx, t)
  ctx.vain_choices = (ctx.vain_choices or 0) + 1
  if ctx.vain_choices > MOST_VAIN_CHOICES and t.q.main_line.count > 1 then
    t.held_until = ctx.now + 1
  end
end

local function pop_if_it_has_room(ctx, holder, lane, from_tail)
  local t = holder.tenant or holder
  if tenants.is_lane_of_strands(lane) then
    local s = strands.first_in(ctx, holder, lane)
    if s and (ctx.keys.shard and asking or needs).try(ctx, s) then
      return route.take(ctx, s, from_tail)
    end
  else
    local task = lanes.pop(ctx, t, lane, from_tail and 'RPOP' or 'LPOP')
    if not (task and route.is_needed(task)) then
      return task
    end
    route.enter(ctx, t, task) -- A list that is named for resources only feeds their strand.
  end
  note_vain_choice(ctx, t)
end

local function pay_deferred(ctx, t, task, meters)
  local cost = charges.has(task, 'is_free') and 0 or task.cost
  if meters then
    allowance.spend(meters, task.cost)
    t.since = t.queued > 0 and t.since > 0 and ctx.now or 0
  end
  usage.add(ctx, t.id, 'extra_cost', cost)
  charges.note(ctx, t, task, cost, ctx.now, meters)
  task.is_deferred = false
  if task.flow and task.flow.paid then
    task.flow.paid = nil
    tasks.repack_tail(task)
  end
  charges.pin(task, ctx.now, task.due)
end

-- Takes the tenant's next task, or else changes the tenant so that it is not chosen in vain again.
-- `held` is optional: the strand to take it from, and the `ref` that its front must have if it has tokens.
local function take_task(ctx, t, worker, held)
  local limits = t.q.rules
  if settings.apply(ctx, t) then
    return nil
  end
  if t.listed_expiry > 0 or limits.max_wait then
    dropping.drop_expired_heads(ctx, t)
  end
  if ctx.budget <= 0 then
    return nil
  end
  local holder, lane = choose_holder(ctx, t, worker)
  if not (lane or held) then
    return nil
  end
  if limits.target_wait and lane then
    local due = t.lanes[holder == t and lane or tenants.MEMBERS].due
    shedding.observe_wait(ctx, t, ctx.now - max(due, t.since))
  end
  local from_tail = limits.lifo and shedding.is_standing(ctx, t)
  local task
  if held then
    local state = held.strand.state
    task = state.size > 0 and (state.ref == held.ref or not state.tokens)
      and route.take(ctx, held.strand, from_tail and not state.tokens)
  elseif #lane == 1 then
    task = lanes.pop(ctx, holder, lane, from_tail and 'RPOP' or 'LPOP')
  else
    task = pop_if_it_has_room(ctx, holder, lane, from_tail)
  end
  if not task then
    return nil
  elseif dropping.is_overdue(ctx, t.q, task) then
    dropping.drop(ctx, t, task, 'expired')
    return nil
  end
  local meters = task.is_deferred and not ctx.rules.dry_run
    and allowance.open(ctx, t.id, t.settings, charges.has(task, 'is_free'))
  local wait = meters and deferral.wait(ctx, t, meters, task.cost) or 0
  if wait > 0 then
    lanes.put_back(ctx, t, task, from_tail and 'RPUSH' or 'LPUSH')
    t.held_until, t.since = ctx.now + wait, ctx.now + wait
    settings.note_hold(ctx, t.q)
    return nil
  end
  local stop_reason = task.item and runs.start_item(ctx, task.item)
  if stop_reason then
    dropping.drop(ctx, t, task, stop_reason)
    return nil
  end
  if task.is_deferred then
    pay_deferred(ctx, t, task, meters)
  end
  if limits.target_wait then
    shedding.observe_start(ctx, t)
  end
  return task
end

local function grant_lease(ctx, t, task, worker, number, hold)
  local q, top = t.q, ctx.rules
  local lease = {
    number = number, started = ctx.now, billed_us = 0, in_flight = 0, overflow_size = task.overflow_size,
    may_repeat = top.acks_late ~= (top.has_ack_exceptions and rules.field(ctx, 'a:' .. task.name) or false),
    ref = task.ref, queue = task.queue, tenant = task.tenant, lane = task.lane, item = task.item,
    member = task.member,
  }
  t.running, q.running, t.is_placed, q.started_at = t.running + 1, q.running + 1, false, ctx.now
  if task.member then
    member_records.adjust(ctx, t, task.member, 'running', 1)
  end
  if task.stage then
    lease.flow, task.stage = uses.begin(ctx, t, task, workers.holder_name(worker, lease)), nil
    lease.flow.hold = hold
    route.note_start(ctx, t, task)
  end
  if task.billing and task.billing.refund_on then
    lease.flow = lease.flow or {}
    lease.flow.has_ledger = true
  end
  if sub(task.lane, 2, 2) == '!' then
    worker.suspects = worker.suspects + 1
  end
  if q.rules.by_cost then
    local us = max(task.cost, 0.001) * 1000000
    clock.bill(t, us)
    newcomers.note_task(q, us)
    if member_records.has_team(t) then
      member_choice.bill(ctx, t, task.member, us, us)
    end
  end
  if t.settings.max_running then
    settings.update_cap(ctx, t)
  end
  t.leased_until = max(t.leased_until, ctx.now + top.lease)
  workers.put_lease(worker, lease)
end

-- Starts one task of the queue under the worker's lease with this number, and returns the task and its
-- record. Nothing if none can start, or if the budget ran out first.
function starting.start_next(ctx, q, worker, number)
  while ctx.budget > 0 and not (q.is_paused or ctx.request) do
    if ctx.unserved then
      serving.serve_one_each(ctx)
    end
    if ctx.strands then
      index.place_changed(ctx, q)
    end
    local t = (worker.kept and keeping or choosing).next_tenant(ctx, q, worker)
    if not (t or ctx.unserved) then
      return nil
    end
    local task = t and take_task(ctx, t, worker)
    if task then
      grant_lease(ctx, t, task, worker, number)
    end
    if t then
      index.place(ctx, t)
    end
    ctx.budget = ctx.budget - 1
    if task then
      return task, tasks.save(ctx, task, tasks.RUNNING)
    end
  end
end

-- The same for the front of a strand whose copies the worker has got, by its answer (`flow/asking.lua`).
function starting.start_held(ctx, s, worker, number, answer)
  local task = take_task(ctx, s.t, worker, { strand = s, ref = answer.ref })
  if task then
    grant_lease(ctx, s.t, task, worker, number, answer.hold)
    index.place(ctx, s.t)
    return task, tasks.save(ctx, task, tasks.RUNNING)
  end
end

return starting
