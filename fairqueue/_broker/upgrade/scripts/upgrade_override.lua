-- Applies a tenant's changed override to its work in layout 1. Arguments: tenant, and some queues.
local rules = require('call.rules')
local util = require('call.util')
local layout1 = require('upgrade.layout1')

local call = redis.call

local function apply(ctx, tenant, is_paused)
  local old, state = tenant.old, tenant.state
  if is_paused then
    state.paused = true
    call('ZREM', old.key .. ':oldest', tenant.id)
    for lane in pairs(state.lanes) do
      layout1.unlist(tenant, lane)
    end
  elseif state.paused or state.capped or state.held_until then
    -- A timer that is due makes layout 1 itself look at the tenant again.
    state.paused, state.capped, state.held_until, state.since = nil, nil, ctx.now, ctx.now
    old.state.next_timer = ctx.now
    call('ZADD', old.key .. ':timers', util.int(ctx.now), tenant.id)
    call('ZADD', old.key .. ':wake', 0, 'work')
  end
end

return function(ctx, args)
  local override = rules.override_of(ctx, args[1])
  for at = 2, #args do
    local old = layout1.load_queue(ctx, args[at])
    if old.state and call('HEXISTS', old.key .. ':tenants', args[1]) == 1 then
      apply(ctx, layout1.load_tenant(ctx, old, args[1]), override and override.paused)
    end
  end
  layout1.save(ctx)
end
