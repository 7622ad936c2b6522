-- A worker holds a task without starting it, for Celery's own rate limit. Until it starts, the task
-- may run again if that worker is lost.
-- Arguments: the worker; the lease's number; '1' if the task may run again from now on.
-- Returns 1, or 0 if the lease is gone or the task is past its latest start.
local queues = require('records.queue')
local tasks = require('records.task')
local workers = require('records.worker')
local dropping = require('life.dropping')

return function(ctx, args)
  local worker = workers.load(ctx, args[1], { args[2] })
  local lease = worker.leases[args[2]]
  local task = lease and tasks.load(ctx, lease.ref)
  if not task or dropping.is_overdue(ctx, queues.load(ctx, task.queue), task) then
    return 0
  end
  lease.may_repeat = args[3] == '1'
  workers.put_lease(worker, lease)
  workers.save(ctx, worker, true)
  return 1
end
