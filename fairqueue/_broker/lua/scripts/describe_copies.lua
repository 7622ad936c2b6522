-- Reads copies of resources. A reader must not store its rules, so it gives those that are needed.
-- Arguments: JSON of the rules' fields 'r:NAME'; a tenant, or ''; the names of the copies.
-- Returns JSON for each:
--   rules, limit, in_use   under the overrides; `limit` is absent if there is none
--   state                  as `resources/resource.lua` lists it
--   obstacle               what holds back the next call, if anything does; see `resources/offers.lua`
--   account                the tenant's, if it is held back alone; see `resources/accounts.lua`
--   waiting_callers, waiting_tenants, held_tenants
local keys = require('call.keys')
local util = require('call.util')
local accounts = require('resources.accounts')
local offers = require('resources.offers')
local resources = require('resources.resource')

local call = redis.call

local function describe(ctx, r, tenant)
  local function key(part)
    return keys.resource(ctx, r.name, part)
  end
  local limit = resources.limit_of(r)
  local is_held = tenant ~= '' and accounts.held_until(ctx, r, tenant)
  -- All who wait for a stopped key sleep, through no fault of their own.
  local all_sleep = r.keyed_of and resources.stopped_until(ctx, r)
  local sleepers = call('ZCOUNT', key('sleepers'), util.int(ctx.now + 1), '+inf')
  return cjson.encode({
    now = ctx.now, is_stored = r.is_stored, rules = r.rules, limit = limit < math.huge and limit or nil,
    in_use = call('ZCOUNT', r.holders, util.int(ctx.now), '+inf'), state = r.state,
    obstacle = offers.obstacle(ctx, r) or nil, account = is_held and accounts.open(ctx, r, tenant) or nil,
    waiting_callers = call('ZCARD', key('waiting')),
    waiting_tenants = call('ZCARD', key('waiters')) + sleepers, held_tenants = all_sleep and 0 or sleepers,
  })
end

return function(ctx, args)
  ctx.rules = { fields = cjson.decode(args[1]), is_whole = true }
  local reply = {}
  for at = 3, #args do
    reply[at - 2] = describe(ctx, resources.load(ctx, args[at]), args[2])
  end
  return reply
end
