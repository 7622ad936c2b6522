-- Stores part of a subscription. Arguments: its id; how many queues come before these; the queues.
-- Returns how many it has now. If that was not the number given, it has added nothing.
local subscriptions = require('upkeep.subscriptions')

return function(ctx, args)
  local id = args[1]
  subscriptions.keep(ctx, id)
  redis.call('HSET', ctx.keys.meta, '2:subscriptions', '1')
  if subscriptions.length(ctx, id) == tonumber(args[2]) then
    for at = 3, #args do
      subscriptions.add_queue(ctx, id, args[at])
    end
  end
  return subscriptions.length(ctx, id)
end
