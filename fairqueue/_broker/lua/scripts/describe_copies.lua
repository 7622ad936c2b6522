-- Reads copies of resources. Arguments: their names.
-- Returns JSON for each:
--   rules, limit, in_use   under the overrides; `limit` is absent if there is none
--   state                  as `resources/resource.lua` lists it
--   waiting_callers, waiting_tenants, held_tenants
local keys = require('call.keys')
local resources = require('resources.resource')

local call = redis.call

return function(ctx, args)
  local reply = {}
  for at, name in ipairs(args) do
    local r = resources.load(ctx, name)
    local limit = resources.limit_of(r)
    local function count(part)
      return call('ZCARD', keys.resource(ctx, name, part))
    end
    reply[at] = cjson.encode({
      now = ctx.now, is_stored = r.is_stored, rules = r.rules, limit = limit < math.huge and limit or nil,
      in_use = call('ZCOUNT', r.holders, ctx.now, '+inf'), state = r.state,
      waiting_callers = count('waiting'), waiting_tenants = count('waiters'),
      held_tenants = count('sleepers'),
    })
  end
  return reply
end
