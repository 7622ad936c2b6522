-- Changes a tenant's override. `recheck_tenant` then applies it to the work that the tenant has.
-- Arguments: tenant; JSON of keys to set; JSON of keys to remove.
local rules = require('call.rules')

local call = redis.call

return function(ctx, args)
  local tenant = args[1]
  local override = rules.override_of(ctx, tenant) or {}
  for key, value in pairs(cjson.decode(args[2])) do
    override[key] = value
  end
  for _, key in ipairs(cjson.decode(args[3])) do
    override[key] = nil
  end
  if next(override) then
    call('HSET', ctx.keys.overrides, tenant, cjson.encode(override))
  else
    call('HDEL', ctx.keys.overrides, tenant)
  end
  call(override.paused and 'SADD' or 'SREM', ctx.keys.paused, tenant)
  -- Both layouts count their changes in the first. The difference is those that layout 1 has made.
  call('HINCRBY', ctx.keys.meta, 'overrides', 1)
  call('HINCRBY', ctx.keys.meta, '2:overrides', 1)
end
