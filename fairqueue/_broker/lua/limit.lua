-- One decision of a limiter.
-- Arguments: a sender and its number for this call, by which a repeat is known and not charged;
-- then name, algorithm, count, period, burst, cost, and the longest wait to reserve for:
-- 0 to allow or refuse, -1 for any. A negative cost is a refund.
-- Returns {1 if it spent the cost, the wait in milliseconds, the cost that is left}, as text.
--@include rates

local sender, seq = P .. 'limiter:' .. take(), take()
local last = decode(call('GET', sender) or '[]')
if last[1] == seq then
  return last[2]
end

local meter = open_rate('l:' .. take(), take(), { take_number(), take_number() }, take_number())
local cost, patience = take_number(), take_number()
local wait = cost > 0 and meter.wait(cost) or 0
local spends = wait <= patience or patience < 0
local left = min(meter.capacity, max(0, meter.left - (spends and cost or 0)))
local reply = { spends and '1' or '0', format('%.17g', wait), format('%.6f', left) }
if spends then
  meter.spend(cost, wait)
  call('SET', sender, encode({ seq, reply }), 'PX', 10000)
end
return reply
