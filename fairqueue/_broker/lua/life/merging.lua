-- A call of a `unique_by` task that finds one waiting is merged into it. The waiting task takes the call's
-- arguments, deadline, cost, tokens and resource keys, and keeps its id, queue, member, priority and place.
--
-- `flow.paid` is the most that any of its calls has cost, if that is more than it costs now.
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local admission = require('limits.admission')
local charges = require('limits.charges')
local locks = require('flow.locks')
local route = require('flow.route')
local dropping = require('life.dropping')
local waiting = require('life.waiting')

local max = math.max

local merging = {}

local function lock_of(ctx, task)
  local id = locks.id_of(task, tasks.AT_UNIQUE)
  return id and locks.load(ctx, id)
end

-- The waiting task that this new one is to be merged into, if any.
function merging.find_target(ctx, task)
  local lock = task.flow and task.flow.merges and lock_of(ctx, task)
  local ref = lock and lock.state.mergeable
  if not ref or task.deadline > 0 and task.deadline < ctx.now then
    return nil
  end
  local target = tasks.load(ctx, ref)
  if target and waiting.is_waiting(target) and lock_of(ctx, target) == lock
    and not dropping.is_overdue(ctx, tenants.owner_of(ctx, target).q, target) then
    return target
  end
  locks.stop_merging(lock, ref)
end

-- Returns the refusal if there is one, and the charges for what the call adds.
function merging.admit(ctx, target, task)
  local more_cost = task.cost - (target.flow.paid or target.cost)
  local demand = { queue = target.queue, tenant = target.tenant, bytes = task.size - target.size }
  demand.cost = more_cost > 0 and more_cost or -1
  local owed = admission.charges_for(ctx, { demand })
  -- The tenant's plan may have changed. An increase is paid when the rest of the task's cost is.
  local charge = owed[1] or {}
  charge.is_deferred = charge.is_deferred or target.is_deferred
  local refused = admission.find_refusal_of_increase(ctx, demand, owed, task.cost)
  charge.is_deferred = target.is_deferred
  return refused, owed
end

local function take_over(ctx, target, task)
  local flow, paid = task.flow, max(task.cost, target.flow.paid or target.cost)
  flow.order, flow.paid = target.flow.order, paid > task.cost and paid or nil
  target.lane = string.match(target.lane, '^.!?') .. string.match(task.lane, '^.!?(.*)')
  target.flow, target.cost, target.deadline = flow, task.cost, task.deadline
  tasks.take_payload(ctx, target, task)
end

-- When it starts after this call, and never sooner than it would have.
local function next_due(ctx, target, task)
  local flow = task.flow
  if not flow.debounce then
    return target.due
  end
  local latest = lock_of(ctx, target).state.first_at + flow.max_debounce
  local due = math.min(latest, task.due)
  return due > ctx.now and max(due, target.due) or target.due
end

-- `is_from_quota` says that what the call adds has been spent there.
function merging.merge(ctx, target, task, is_from_quota)
  local due = next_due(ctx, target, task)
  local more_cost = target.is_deferred and 0 or max(0, task.cost - (target.flow.paid or target.cost))
  queues.count(tenants.owner_of(ctx, target).q, 'merged')
  waiting.take_out(ctx, target, function(t)
    local was_queued = target.state == tasks.QUEUED
    usage.add(ctx, t.id, 'extra_cost', more_cost)
    charges.note(ctx, t, target, more_cost, ctx.now, is_from_quota)
    charges.pin(target, charges.time_of(target), due)
    take_over(ctx, target, task)
    if was_queued and due == target.due then
      route.enter(ctx, t, target)
    elseif due == target.due then
      waiting.schedule(ctx, t, target, due)
    else
      route.free_keys(ctx, locks.ids_of(target), target.ref, true)
      target.due = due
      waiting.store(ctx, t, target)
    end
  end)
end

return merging
