-- Stores part of a finished fan-out from another store. Its state comes last, and makes it visible.
-- Arguments: the run's id; how long it lasts; its state, or ''; any number of: position, result.
local keys = require('call.keys')

local call = redis.call

return function(ctx, args)
  local id, lasts = args[1], args[2]
  if args[4] then
    call('HSET', keys.run(ctx, id, 'items'), unpack(args, 4))
    call('PEXPIRE', keys.run(ctx, id, 'items'), lasts)
  end
  if args[3] ~= '' then
    call('SET', keys.run(ctx, id), args[3], 'PX', lasts)
  end
end
