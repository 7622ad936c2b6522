-- Has a queue's pause hold for the workers of layout 1 too, if any has run within a day.
-- Arguments: queue; '1' to pause.
local layout1 = require('upgrade.layout1')

local call = redis.call

return function(ctx, args)
  local old, is_paused = layout1.load_queue(ctx, args[1]), args[2] == '1' or nil
  local last_sweep = tonumber(call('HGET', ctx.keys.meta, 'beat') or '')
  if not old.state and is_paused and last_sweep and ctx.now - last_sweep < 86400000 then
    old.state = {
      queued = 0, scheduled = 0, running = 0, held = 0, bytes = 0, waiting_tenants = 0, seq = 0, epoch = 0,
      clock = 0, lifted = 0, gates = {},
    }
    call('SADD', layout1.key(ctx, 'queues'), old.name)
  end
  if old.state then
    old.state.paused, old.state.paused_in_2 = is_paused, is_paused
    call('ZADD', old.key .. ':wake', 0, 'work')
    layout1.save(ctx)
  end
end
