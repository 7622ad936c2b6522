-- What a tenant has left of its rate and its quota. Argument: the tenant.
-- Returns JSON: now, and `rate` and `quota` if it has them. Each has limit, left, window, and `full_in`.
local rules = require('call.rules')
local allowance = require('limits.allowance')

return function(ctx, args)
  local found = { now = ctx.now }
  for _, meter in ipairs(allowance.open(ctx, args[1], rules.of_tenant(ctx, args[1]))) do
    local full_in = meter.starts_at and meter.starts_at + meter.window - ctx.now or meter.wait(meter.capacity)
    found[meter.reason] = { limit = meter.limit, left = meter.left, window = meter.window, full_in = full_in }
  end
  return cjson.encode(found)
end
