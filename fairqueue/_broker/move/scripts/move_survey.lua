-- What some of this shard's queues still hold.
-- Arguments: the cursor that the last call returned, at first '0'.
-- Returns {the cursor, which is '0' again at the end, and for each queue that holds anything:
--          {its name, queued, scheduled, staged, running, reports, when a task was last sent to it}}.
local keys = require('call.keys')
local queues = require('records.queue')

local call = redis.call

return function(ctx, args)
  local page = call('ZSCAN', ctx.keys.queues, args[1], 'COUNT', '100')
  local reply = { page[1] }
  for i = 1, #page[2], 2 do
    local q = queues.load(ctx, page[2][i])
    local reports = call('LLEN', keys.of_queue(q.key, 'reports'))
      + call('ZCARD', keys.of_queue(q.key, 'report-leases'))
    if q.queued + q.scheduled + q.staged + q.running + reports > 0 then
      reply[#reply + 1] = { q.name, q.queued, q.scheduled, q.staged, q.running, reports, q.produced_at }
    end
  end
  return reply
end
