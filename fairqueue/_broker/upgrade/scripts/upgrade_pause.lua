-- Has a queue's pause hold for the workers of layout 1 too, which a rollback may bring back at any time.
-- Arguments: queue; '1' to pause.
local layout1 = require('upgrade.layout1')

local call = redis.call

return function(ctx, args)
  local old, is_paused = layout1.load_queue(ctx, args[1]), args[2] == '1' or nil
  if not old.state and is_paused then
    old.state = {
      queued = 0, scheduled = 0, running = 0, held = 0, bytes = 0, waiting_tenants = 0, seq = 0, epoch = 0,
      clock = 0, lifted = 0, gates = {},
    }
    call('SADD', layout1.key(ctx, 'queues'), old.name)
  end
  if not old.state then
    return
  elseif is_paused or call('EXISTS', old.key .. ':counts', old.key .. ':tenants') > 0 then
    old.state.paused, old.state.paused_in_2 = is_paused, is_paused
    call('ZADD', old.key .. ':wake', 0, 'work')
    layout1.save(ctx)
  else
    call('DEL', old.key, old.key .. ':wake') -- It held nothing but the pause.
    call('SREM', layout1.key(ctx, 'queues'), old.name)
  end
end
