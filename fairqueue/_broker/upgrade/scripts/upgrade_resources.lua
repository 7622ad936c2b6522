-- Gives each resource that layout 2 has not used yet its pushback, breaker and limit from layout 1.
local keys = require('call.keys')
local layout1 = require('upgrade.layout1')

local call = redis.call

return function(ctx)
  for _, name in ipairs(ctx.rules.resources) do
    local key = layout1.key(ctx, 'r:' .. name)
    local stored = call('EXISTS', keys.resource(ctx, name)) == 0 and call('GET', key)
    if stored then
      local state, controller = cjson.decode(stored), call('GET', key .. ':controller')
      state.line, state.patience = nil, nil
      call('SET', keys.resource(ctx, name), cjson.encode(state))
      if controller then
        call('SET', keys.resource(ctx, name, 'controller'), controller)
      end
    end
  end
end
