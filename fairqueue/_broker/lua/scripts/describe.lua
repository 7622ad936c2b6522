-- The records of a queue and of some of its tenants, as JSON with the names that `records/` gives.
-- Arguments: queue, and any number of tenants.
-- Returns {the queue's, then each tenant's}. A record that does not exist is '{}'.
local queues = require('records.queue')
local tenants = require('records.tenant')
local describing = require('records.describing')

return function(ctx, args)
  local q = queues.load(ctx, args[1])
  local reply = { describing.as_json(q) }
  for at = 2, #args do
    reply[at] = describing.as_json(tenants.peek(ctx, q, args[at]))
  end
  return reply
end
