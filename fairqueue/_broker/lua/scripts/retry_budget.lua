-- A task's retry budget: its successes and retries, fading over about a minute.
-- Arguments: the task's name; '' to count a success, or the ratio to ask for a retry; the floor.
-- Returns 1 if the retry may go ahead, else 0.
local keys = require('call.keys')
local meter = require('limits.meter')

return function(ctx, args)
  local key, ratio, least = keys.retries(ctx, args[1]), tonumber(args[2]), tonumber(args[3])
  local at, successes, retries = meter.read(ctx, key)
  local kept = math.exp(-math.max(0, ctx.now - (at or ctx.now)) / 60000)
  successes, retries = (successes or 0) * kept, (retries or 0) * kept
  if not ratio then
    successes = successes + 1
  elseif retries + 1 <= math.max(least, successes * ratio) + 0.01 then
    retries = retries + 1
  else
    return 0
  end
  meter.write(ctx, key, 600000, ctx.now, successes, retries)
  return 1
end
