-- Wake-up tokens. One idle worker takes a token, and passes it on if it leaves work behind.
local keys = require('call.keys')

local call = redis.call

local wake = {}

function wake.subscription(ctx, id)
  call('ZADD', keys.subscription(ctx, id, 'wake'), '0', 'work')
end

-- On a Cluster, the token for workers that have a backlog: a tenant here may be next now.
function wake.news(q)
  call('ZADD', keys.of_queue(q.key, 'news'), '0', 'work')
end

-- Also tells the workers that follow the queue through a subscription (`upkeep/subscriptions.lua`).
function wake.queue(ctx, name)
  call('ZADD', keys.of_queue(keys.queue(ctx, name), 'wake'), '0', 'work')
  local watchers = ctx.has_subscriptions and call('HGET', ctx.keys.watchers, name)
  if watchers then
    for id, position in string.gmatch(watchers, '(%w+):(%d+)') do
      call('ZADD', keys.subscription(ctx, id, 'ready'), 'NX', position, name)
      wake.subscription(ctx, id)
    end
  end
end

return wake
