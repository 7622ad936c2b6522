-- One decision of a limiter.
-- Arguments
--   sender, number   by these a repeat is known, and not charged
--   name, algorithm, count, period, burst
--   cost             negative for a refund
--   patience         the longest wait to reserve for: 0 to allow or refuse, -1 for any
-- Returns {1 if it spent the cost, the wait in milliseconds, the cost that is left}, as text.
local keys = require('call.keys')
local allowance = require('limits.allowance')

return function(ctx, args)
  local reply_key, number = keys.limiter_reply(ctx, args[1]), args[2]
  local last = cjson.decode(redis.call('GET', reply_key) or '[]')
  if last[1] == number then
    return last[2]
  end
  local rate, cost, patience = { tonumber(args[5]), tonumber(args[6]) }, tonumber(args[8]), tonumber(args[9])
  local meter = allowance.open_rate(ctx, 'l:' .. args[3], args[4], rate, tonumber(args[7]))
  local wait = cost > 0 and meter.wait(cost) or 0
  local spends = wait <= patience or patience < 0
  local left = math.min(meter.capacity, math.max(0, meter.left - (spends and cost or 0)))
  local reply = { spends and '1' or '0', string.format('%.17g', wait), string.format('%.6f', left) }
  if spends then
    meter.spend(cost, wait)
    redis.call('SET', reply_key, cjson.encode({ number, reply }), 'PX', 10000)
  end
  return reply
end
