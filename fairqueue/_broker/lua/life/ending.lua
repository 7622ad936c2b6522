-- What happens to a lease after its start: it is renewed, and it ends.
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local workers = require('records.worker')
local charges = require('limits.charges')
local resources = require('resources.resource')
local clock = require('fairness.clock')
local member_choice = require('fairness.member_choice')
local newcomers = require('fairness.newcomers')
local settings = require('fairness.settings')
local locks = require('flow.locks')
local route = require('flow.route')
local uses = require('flow.uses')
local dead_list = require('life.dead_list')
local dropping = require('life.dropping')
local lanes = require('life.lanes')
local reports = require('life.reports')
local runs = require('life.runs')
local trace = require('life.trace')
local waiting = require('life.waiting')

local sub, min, max = string.sub, math.min, math.max

-- The outcomes that put a task back. 'undecodable' buries it, 'lapsed' fails it, and the rest finish it:
-- succeeded, failed, timed_out, retried, ignored, revoked.
local RETURNS = {
  lost = true, pushback = true, requeued = true, unstarted = true, resources_changed = true,
  interrupted = true,
}

-- A pushback of no time at all still has to grow.
local LEAST_PAUSE_MS = 50

local ending = {}

local function bill_until(ctx, t, lease, took_us, has_ended)
  local owed_us = took_us - lease.billed_us
  if owed_us > 0 then
    lease.billed_us, t.q.busy_us = took_us, t.q.busy_us + owed_us
    usage.add(ctx, t.id, 'worker_us', owed_us)
    if not t.q.rules.by_cost then
      clock.bill(t, owed_us)
      if lease.member or t.extra.has_team then
        member_choice.bill(ctx, t, lease.member, owed_us, has_ended and took_us)
      end
    end
  end
end

function ending.renew(ctx, worker, lease, took_us)
  local t = tenants.owner_of(ctx, lease)
  bill_until(ctx, t, lease, took_us)
  t.estimate_us = max(clock.estimate_us(t), took_us)
  t.leased_until = max(t.leased_until, ctx.now + ctx.rules.lease)
  if #lease.lane > 1 then
    uses.renew(ctx, lease, workers.holder_name(worker, lease), took_us)
  end
  workers.put_lease(worker, lease)
end

-- A task that keeps being lost may be what kills its workers, and the tasks beside it with them. So it
-- goes in a line of suspects, of which a worker runs one at a time, before its last delivery at the latest.
function ending.mark_if_suspect(ctx, task)
  if task.tries >= max(1, min(2, ctx.rules.max_deliveries - 1)) and sub(task.lane, 2, 2) ~= '!' then
    task.lane = sub(task.lane, 1, 1) .. '!' .. sub(task.lane, 2)
  end
end

-- The first time, a task with a resource waits for the resource's own pause. It waits twice as long each
-- time after that, so one that is always pushed back seldom pauses the others.
local function push_back(ctx, t, task, pause, cap)
  task.flow = task.flow or {}
  local before = task.flow.pushbacks or 0
  task.flow.pushbacks = before + 1
  tasks.repack_tail(task)
  if cap and before == 0 then
    return lanes.put_back(ctx, t, task)
  end
  local wait = cap and max(pause, LEAST_PAUSE_MS) * 2 ^ min(before, 40) or pause
  local at, max_wait = ctx.now + min(wait, cap or resources.MOST_PUSHBACK_MS), t.q.rules.max_wait
  if task.deadline > 0 and at > task.deadline or max_wait and at - task.due > max_wait then
    dropping.drop(ctx, t, task, 'expired')
  else
    waiting.schedule(ctx, t, task, at)
  end
end

-- For a task whose producer did not know all of its resources and keys.
local function change_needs(ctx, t, task, detail)
  local names, text = string.match(detail, '^(%S*) ?(.*)$')
  local flow = text ~= '' and cjson.decode(text) or task.flow
  if task.flow and flow.order ~= task.flow.order then
    route.free_keys(ctx, locks.ids_of(task), task.ref)
  end
  task.lane, task.flow = string.match(task.lane, '^.!?') .. names, flow
  tasks.repack_tail(task)
  lanes.put_back(ctx, t, task)
end

local function put_back(ctx, t, task, outcome, detail, pushback_cap)
  task.is_redelivered = task.is_redelivered or outcome == 'lost' or outcome == 'requeued'
    or outcome == 'interrupted'
  if task.flow then
    route.note_return(ctx, task)
  end
  if outcome == 'pushback' then
    push_back(ctx, t, task, tonumber(string.match(detail, '^%d+')) or 0, pushback_cap)
  elseif outcome == 'requeued' then
    local due = ctx.now + (tonumber(detail) or 0)
    charges.pin(task, charges.time_of(task), due)
    task.due = due
    waiting.store(ctx, t, task)
  elseif outcome == 'resources_changed' then
    change_needs(ctx, t, task, detail)
  else
    lanes.put_back(ctx, t, task)
  end
end

local function release_item(ctx, item, outcome)
  if item then
    runs.release_item(ctx, item, outcome == 'timed_out' and 't' or 'f!' .. outcome)
  end
end

-- For a task that has left its lease with no result: it goes back, or ends with a report.
-- `name` is the lease's, and `pushback_cap` is nil if it had no resource.
function ending.take_back(ctx, t, task, outcome, detail, name, pushback_cap)
  if outcome == 'lost' then
    task.tries = task.tries + 1
  end
  if outcome == 'lapsed' then
    queues.count(t.q, 'finished:lapsed')
    reports.add_task(ctx, t, task, outcome)
  elseif outcome == 'undecodable' then
    dead_list.bury(ctx, t, task, outcome, name)
  elseif outcome == 'lost' and task.tries >= ctx.rules.max_deliveries then
    dead_list.bury(ctx, t, task, 'dead', name)
  elseif dropping.take_revoke(ctx, task) then
    dropping.drop(ctx, t, task, 'revoked')
    return
  else
    if outcome == 'lost' then
      queues.count(t.q, 'redelivered')
      ending.mark_if_suspect(ctx, task)
    end
    put_back(ctx, t, task, outcome, detail, pushback_cap)
    return
  end
  release_item(ctx, task.item, outcome)
end

-- `detail` is the pause of a requeue; the new resources, a space and the new `flow`; or else as
-- `resources/holding.lua` reads it.
-- A lease that has 'lapsed' is 'lost' if its task may run again.
function ending.end_lease(ctx, worker, lease, outcome, took_us, detail)
  local t = tenants.owner_of(ctx, lease)
  local q = t.q
  workers.remove_lease(worker, lease)
  tenants.adjust(t, 'running', -1)
  if lease.member then
    member_records.adjust(ctx, t, lease.member, 'running', -1)
  end
  if t.extra.is_in_headroom then
    t.extra.is_in_headroom = nil
  end
  bill_until(ctx, t, lease, took_us, true)
  t.is_at_share, t.is_capped = false, t.is_capped and settings.is_at_cap(ctx, t)
  if took_us > 0 then
    clock.revise_estimate(t, took_us)
    clock.revise_estimate(q, took_us)
    if not q.rules.by_cost then
      newcomers.note_task(q, took_us)
    end
    local task = ctx.trace_channel and tasks.load(ctx, lease.ref)
    if task then
      trace.record(ctx, task, took_us)
    end
  end
  local pushback_cap
  if #lease.lane > 1 then
    if sub(lease.lane, 2, 2) == '!' then
      worker.suspects, q.wakes = max(0, worker.suspects - 1), true
    end
    pushback_cap = uses.finish(ctx, lease, workers.holder_name(worker, lease), outcome, took_us, detail)
  end
  outcome = outcome == 'lapsed' and lease.may_repeat and 'lost' or outcome
  if RETURNS[outcome] or outcome == 'lapsed' or outcome == 'undecodable' then
    local task = tasks.load(ctx, lease.ref)
    if task and task.state == tasks.RUNNING then
      return ending.take_back(ctx, t, task, outcome, detail, workers.holder_name(worker, lease), pushback_cap)
    end
    queues.count(q, 'evicted')
  else
    tasks.delete(ctx, lease.ref, lease.overflow_size)
    if outcome == 'succeeded' then
      q.succeeded = q.succeeded + 1
    else
      queues.count(q, outcome == 'revoked' and outcome or 'finished:' .. outcome)
    end
  end
  if lease.member then
    member_records.adjust(ctx, t, lease.member, 'tasks', -1)
  end
  if lease.flow or outcome ~= 'succeeded' then
    charges.close(ctx, t, outcome, lease.flow and lease.flow.has_ledger and lease.ref)
  end
  if lease.flow and lease.flow.locks then
    route.free_keys(ctx, lease.flow.locks, lease.ref)
  end
  release_item(ctx, lease.item, outcome)
end

-- A fetch's arguments from `first` on are any number of: a lease's number, outcome, microseconds run, detail.
-- Returns the worker.
function ending.end_leases(ctx, worker_id, args, first)
  local numbers = {}
  for at = first, #args, 4 do
    numbers[#numbers + 1] = args[at]
  end
  local worker, budget = workers.load(ctx, worker_id, numbers), ctx.budget
  for at = first, #args, 4 do
    local lease, outcome = worker.leases[args[at]], args[at + 1]
    if lease then
      ending.end_lease(ctx, worker, lease, outcome, tonumber(args[at + 2]), args[at + 3])
    elseif outcome == 'unstarted' then
      -- The worker has given up on a fetch, which may still be on its way here.
      worker.fence = math.max(worker.fence, args[at] + 1)
    end
  end
  ctx.budget = budget -- The worker limits how many it ends.
  return worker
end

return ending
