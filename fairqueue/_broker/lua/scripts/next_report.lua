-- The name of the task of a queue's first report, or else of the first under a lease that has lapsed.
-- Arguments: queue. Returns '' if there is none, or if it is a fan-out's `then`.
local keys = require('call.keys')
local util = require('call.util')
local reports = require('life.reports')

return function(ctx, args)
  local queue_key = keys.queue(ctx, args[1])
  local report = redis.call('LINDEX', keys.of_queue(queue_key, 'reports'), '0')
  local lapsed = not report and util.members_up_to(keys.of_queue(queue_key, 'report-leases'), ctx.now, 1)[1]
  if lapsed then
    report = redis.call('LINDEX', keys.lent_reports(queue_key, lapsed), '0')
  end
  local task = report and select(3, reports.open(ctx, report))
  return task and task.name or ''
end
