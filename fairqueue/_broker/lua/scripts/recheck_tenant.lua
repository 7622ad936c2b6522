-- Applies a tenant's settings to its work in some of the busy queues.
-- Arguments: tenant; the cursor that the last call returned, at first '0'.
-- Returns the cursor, which is '0' again at the end.
local keys = require('call.keys')
local queues = require('records.queue')
local tenants = require('records.tenant')
local members = require('fairness.members')
local settings = require('fairness.settings')
local route = require('flow.route')
local commit = require('life.commit')

return function(ctx, args)
  local tenant, page = args[1], redis.call('ZSCAN', ctx.keys.busy, args[2], 'COUNT', '40')
  for i = 1, #page[2], 2 do
    if redis.call('HEXISTS', keys.queue(ctx, page[2][i]), tenant) == 1 then
      local t = tenants.load(ctx, queues.load(ctx, page[2][i]), tenant)
      settings.recheck(ctx, t)
      members.review(ctx, t, 8)
      route.review(ctx, t, 8)
    end
  end
  commit.save_all(ctx)
  return page[1]
end
