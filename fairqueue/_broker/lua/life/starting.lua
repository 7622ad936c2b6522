-- Which of a tenant's tasks starts next, and the lease that it starts under.
local rules = require('call.rules')
local tasks = require('records.task')
local workers = require('records.worker')
local allowance = require('limits.allowance')
local deferral = require('limits.deferral')
local shedding = require('limits.shedding')
local resources = require('resources.resource')
local choosing = require('fairness.choosing')
local clock = require('fairness.clock')
local index = require('fairness.index')
local newcomers = require('fairness.newcomers')
local settings = require('fairness.settings')
local dropping = require('life.dropping')
local lanes = require('life.lanes')
local runs = require('life.runs')

local byte, sub, max = string.byte, string.sub, math.max

local starting = {}

local function goes_before(name, lane, other_name, other)
  local priority, other_priority = byte(name), byte(other_name)
  if priority ~= other_priority then
    return priority < other_priority
  end
  return lanes.came_before(lane, other)
end

local function choose_lane(t, usable)
  local best = next(t.lanes)
  if best and #best == 1 and usable[''] and not next(t.lanes, best) then
    return best -- Its only lane needs nothing.
  end
  best = nil
  for name, lane in pairs(t.lanes) do
    local user = usable[sub(name, 2)]
    if (user == true or user == t.id) and (not best or goes_before(name, lane, best, t.lanes[best])) then
      best = name
    end
  end
  return best
end

-- Takes the tenant's next task, or else changes the tenant so that it is not chosen in vain again.
local function take_task(ctx, t, usable)
  local limits = t.q.rules
  if settings.apply(ctx, t) then
    return nil
  end
  if t.listed_expiry > 0 or limits.max_wait then
    dropping.drop_expired_heads(ctx, t)
  end
  local lane = ctx.budget > 0 and choose_lane(t, usable)
  if not lane then
    return nil
  end
  if limits.target_wait then
    shedding.observe_wait(ctx, t, ctx.now - max(t.lanes[lane].due, t.since))
  end
  local from_tail = limits.lifo and shedding.is_standing(ctx, t)
  local task = lanes.pop(ctx, t, lane, from_tail and 'RPOP' or 'LPOP')
  if not task then
    return nil
  elseif dropping.is_overdue(ctx, t.q, task) then
    dropping.drop(ctx, t, task, 'expired')
    return nil
  end
  local meters = task.is_deferred and not ctx.rules.dry_run and allowance.open(ctx, t.id, t.settings)
  local wait = meters and deferral.wait(ctx, t, meters, task.cost) or 0
  if wait > 0 then
    lanes.push(t, task, from_tail and 'RPUSH' or 'LPUSH')
    t.held_until, t.since = ctx.now + wait, ctx.now + wait
    settings.note_hold(ctx, t.q)
    return nil
  end
  local stop_reason = task.item and runs.start_item(ctx, task.item)
  if stop_reason then
    dropping.drop(ctx, t, task, stop_reason)
    return nil
  end
  if meters then
    allowance.spend(meters, task.cost)
    t.since = t.queued > 0 and t.since > 0 and ctx.now or 0
  end
  if limits.target_wait then
    shedding.observe_start(ctx, t)
  end
  return task
end

local function take_resources(ctx, t, worker, lease, line)
  local account = t.extra.lines[line]
  account.running = account.running + 1
  -- A tenant that a resource held back has fallen behind the clock, which is no credit.
  t.used = max(t.used, t.q.clock)
  if sub(line, 1, 1) == '!' then
    worker.suspects = worker.suspects + 1
  end
  for _, r in ipairs(resources.of_line(ctx, line)) do
    resources.acquire(ctx, r, workers.holder_name(worker, lease), ctx.rules.lease)
    lease.in_flight = lease.in_flight > 0 and lease.in_flight or r.in_use
  end
end

local function grant_lease(ctx, t, task, worker, number)
  local q, top, line = t.q, ctx.rules, sub(task.lane, 2)
  local lease = {
    number = number, started = ctx.now, billed_us = 0, in_flight = 0, overflow_size = task.overflow_size,
    may_repeat = top.acks_late ~= (top.has_ack_exceptions and rules.field(ctx, 'a:' .. task.name) or false),
    ref = task.ref, queue = task.queue, tenant = task.tenant, lane = task.lane, item = task.item,
  }
  if line ~= '' then
    take_resources(ctx, t, worker, lease, line)
  end
  if q.rules.by_cost then
    local us = max(task.cost, 0.001) * 1000000
    clock.bill(t, line, us)
    newcomers.note_task(q, us)
  end
  t.running, q.running, t.is_placed, q.started_at = t.running + 1, q.running + 1, false, ctx.now
  if t.settings.max_running then
    settings.update_cap(ctx, t)
  end
  t.leased_until = max(t.leased_until, ctx.now + top.lease)
  workers.put_lease(worker, lease)
end

-- Starts one task of the queue under the worker's lease with this number, and returns the task and its
-- record. Nothing if none can start, or if the budget ran out first.
function starting.start_next(ctx, q, worker, number)
  while ctx.budget > 0 and not q.is_paused do
    local t, usable, open = choosing.next_tenant(ctx, q, worker)
    if not t then
      return nil
    end
    local task = take_task(ctx, t, usable)
    if task then
      grant_lease(ctx, t, task, worker, number)
    end
    index.place(ctx, t)
    ctx.budget = ctx.budget - 1
    if task then
      -- The queue has had its chance at every open resource, whether or not it took it.
      if q.extra.lines then
        for line in pairs(open) do
          choosing.leave_resources(ctx, q, line)
        end
      end
      return task, tasks.save(ctx, task, tasks.RUNNING)
    end
  end
end

return starting
