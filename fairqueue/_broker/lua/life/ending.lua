-- What happens to a lease after its start: it is renewed, and it ends.
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local workers = require('records.worker')
local releases = require('resources.releases')
local resources = require('resources.resource')
local clock = require('fairness.clock')
local newcomers = require('fairness.newcomers')
local settings = require('fairness.settings')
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

local ending = {}

local function bill_until(t, lease, took_us)
  local owed_us = took_us - lease.billed_us
  if owed_us > 0 then
    lease.billed_us, t.q.busy_us = took_us, t.q.busy_us + owed_us
    if not t.q.rules.by_cost then
      clock.bill(t, sub(lease.lane, 2), owed_us)
    end
  end
end

function ending.renew(ctx, worker, lease, took_us)
  local t = tenants.owner_of(ctx, lease)
  bill_until(t, lease, took_us)
  t.estimate_us = max(clock.estimate_us(t), took_us)
  t.leased_until = max(t.leased_until, ctx.now + ctx.rules.lease)
  for _, r in ipairs(resources.of_line(ctx, sub(lease.lane, 2))) do
    resources.hold(ctx, r, workers.holder_name(worker, lease), ctx.rules.lease)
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

local function put_back(ctx, t, task, outcome, detail)
  task.is_redelivered = task.is_redelivered or outcome == 'lost' or outcome == 'requeued'
    or outcome == 'interrupted'
  if outcome == 'requeued' or outcome == 'pushback' and not string.find(task.lane, '[^!]', 2) then
    task.due = ctx.now + (tonumber(detail) or 0)
    waiting.store(ctx, t, task)
  elseif outcome == 'resources_changed' then
    task.lane, task.is_deferred = string.match(task.lane, '^.!?') .. detail, false
    waiting.store(ctx, t, task)
  else
    tasks.save(ctx, task, tasks.QUEUED)
    lanes.push_in_order(t, task)
  end
end

local function release_item(ctx, item, outcome)
  if item then
    runs.release_item(ctx, item, outcome == 'timed_out' and 't' or 'f!' .. outcome)
  end
end

-- For a task that has left its lease with no result: it goes back, or ends with a report.
-- `name` is the lease's.
function ending.take_back(ctx, t, task, outcome, detail, name)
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
    put_back(ctx, t, task, outcome, detail)
    return
  end
  release_item(ctx, task.item, outcome)
end

local function give_back_resources(ctx, t, worker, lease, ended)
  local line = sub(lease.lane, 2)
  local account = t.extra.lines and t.extra.lines[line]
  if account then
    account.running = max(0, account.running - 1)
  end
  if sub(line, 1, 1) == '!' then
    worker.suspects, t.q.wakes = max(0, worker.suspects - 1), true
  end
  for _, r in ipairs(resources.of_line(ctx, line)) do
    releases.release(ctx, r, workers.holder_name(worker, lease), ended)
  end
end

-- `detail` is the pause of a pushback or a requeue, or the new resources.
-- A lease that has 'lapsed' is 'lost' if its task may run again.
function ending.end_lease(ctx, worker, lease, outcome, took_us, detail)
  local t = tenants.owner_of(ctx, lease)
  local q = t.q
  workers.remove_lease(worker, lease)
  tenants.adjust(t, 'running', -1)
  bill_until(t, lease, took_us)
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
  if #lease.lane > 1 then
    give_back_resources(ctx, t, worker, lease, {
      outcome = outcome, started = lease.started, took_us = took_us, in_flight = lease.in_flight,
      pause = tonumber(detail),
    })
  end
  outcome = outcome == 'lapsed' and lease.may_repeat and 'lost' or outcome
  if RETURNS[outcome] or outcome == 'lapsed' or outcome == 'undecodable' then
    local task = tasks.load(ctx, lease.ref)
    if task and task.state == tasks.RUNNING then
      return ending.take_back(ctx, t, task, outcome, detail, workers.holder_name(worker, lease))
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
  release_item(ctx, lease.item, outcome)
end

return ending
