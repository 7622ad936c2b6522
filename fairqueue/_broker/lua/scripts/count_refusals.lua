-- Counts refusals that a producer made on its own.
-- Arguments: any number of: queue, tenant, reason, how many.
local queues = require('records.queue')
local commit = require('life.commit')

return function(ctx, args)
  for at = 1, #args, 4 do
    queues.count_refusals(ctx, args[at], args[at + 1], args[at + 2], tonumber(args[at + 3]))
  end
  commit.save_all(ctx)
end
