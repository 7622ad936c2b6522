-- Adds what a worker has summed since its last call to a queue's histograms and recent figures.
-- Arguments: queue; JSON with `counts` by counter, and `served` and `busy` (milliseconds) by tenant.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')

return function(ctx, args)
  local key, figures = keys.queue(ctx, args[1]), cjson.decode(args[2])
  for counter, by in pairs(figures.counts) do
    redis.call('HINCRBY', keys.of_queue(key, 'counts'), counter, util.int(by))
  end
  queues.count_recent(ctx, key, 'served', figures.served)
  queues.count_recent(ctx, key, 'busy', figures.busy)
end
