-- Gives a tenant quota back, and takes the same off today's cost.
-- Arguments: sender and number, as for `enqueue`; tenant; cost.
local rules = require('call.rules')
local senders = require('records.sender')
local usage = require('records.usage')
local charges = require('limits.charges')
local commit = require('life.commit')

return function(ctx, args)
  local sender, number, tenant, cost = args[1], tonumber(args[2]), args[3], tonumber(args[4])
  if not senders.is_repeat(ctx, sender, number) then
    senders.note(ctx, sender, number)
    usage.add(ctx, tenant, 'extra_cost', -cost)
    charges.change_quota(ctx, tenant, rules.of_tenant(ctx, tenant), -cost, ctx.now)
    commit.save_all(ctx)
  end
end
