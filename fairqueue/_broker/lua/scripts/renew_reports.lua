-- Renews a worker's lease on some of a queue's reports, and drops those that it has made.
-- Arguments: queue; the lease's name; how many of its reports, the last ones, are still to make.
-- Returns 1, or 0 if the lease lapsed and another worker has taken it over.
local keys = require('call.keys')
local util = require('call.util')
local commit = require('life.commit')
local reports = require('life.reports')

local call = redis.call

return function(ctx, args)
  local queue_key, name = keys.queue(ctx, args[1]), args[2]
  local leases, mine = keys.of_queue(queue_key, 'report-leases'), keys.lent_reports(queue_key, name)
  if not call('ZSCORE', leases, name) then
    return 0
  end
  for _ = 1, call('LLEN', mine) - args[3] do
    reports.forget(ctx, call('LPOP', mine))
  end
  call('ZADD', leases, util.int(ctx.now + reports.lease_ms(ctx)), name)
  commit.save_all(ctx)
  return 1
end
