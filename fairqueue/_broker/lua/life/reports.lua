-- Tasks that ended in the broker, until a worker has told the result backend and followed their canvas.
-- A report is 'kind ref', or 'then run' for the callback of a fan-out.
local keys = require('call.keys')
local member_records = require('records.member')
local tasks = require('records.task')
local tenants = require('records.tenant')
local charges = require('limits.charges')
local route = require('flow.route')

local call = redis.call

local reports = {}

function reports.add(ctx, q, kind, name)
  if call('RPUSH', keys.of_queue(q.key, 'reports'), kind .. ' ' .. name) == 1 then
    call('SADD', ctx.keys.reporting, q.name)
  end
  -- The next fetch from the queue tells its worker, and clears the mark.
  q.has_new_reports, q.wakes = true, true
end

-- For a task that is in no lane, schedule or lease. It counts toward the bounds while it has arguments.
function reports.add_task(ctx, t, task, kind)
  route.leave(ctx, task)
  if kind == 'revoked' and tasks.drop_arguments(ctx, task) then
    tasks.save(ctx, task, tasks.EMPTIED)
    member_records.adjust(ctx, t, task.member, 'tasks', -1)
  else
    tasks.save(ctx, task, tasks.UNREPORTED)
    tenants.adjust(t, 'unreported', 1)
    tenants.adjust(t, 'bytes', task.size)
  end
  tasks.unlist(ctx, task.ref)
  charges.close(ctx, t, kind, charges.has(task, 'refund_on') and task.ref)
  reports.add(ctx, t.q, kind, task.ref)
end

-- The report's kind, its ref or run, and its task if it has one.
function reports.open(ctx, report)
  local kind, name = string.match(report, '^(%S+) (.*)$')
  local task = kind ~= 'then' and tasks.load(ctx, name)
  return kind, name, task and task.state >= tasks.UNREPORTED and task or nil
end

-- For a report that has been made.
function reports.forget(ctx, report)
  local _, _, task = reports.open(ctx, report)
  if not task then
    return
  end
  tasks.delete(ctx, task.ref, task.overflow_size)
  if task.state == tasks.UNREPORTED then
    local t = tenants.owner_of(ctx, task)
    tenants.adjust(t, 'unreported', -1)
    tenants.adjust(t, 'bytes', -task.size)
    member_records.adjust(ctx, t, task.member, 'tasks', -1)
  end
end

-- Workers renew a lease on reports every second.
function reports.lease_ms(ctx)
  return math.min(60000, math.max(ctx.rules.lease, 10000))
end

return reports
