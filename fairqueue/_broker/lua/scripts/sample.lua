-- Adds a sample to a queue's history if one is due, as a sweep does. Arguments: the queue.
local history = require('records.history')
local queues = require('records.queue')

return function(ctx, args)
  history.sample(ctx, queues.load(ctx, args[1]))
end
