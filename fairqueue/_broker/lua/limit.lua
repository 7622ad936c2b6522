-- One decision of a limiter.
-- Arguments: name, algorithm, count, period, burst, cost, and the longest wait to reserve for:
-- 0 to allow or refuse, -1 for any. A negative cost is a refund.
-- Returns {1 if it spent the cost, the wait in milliseconds, the cost that is left}, as text.
--@include rates

local meter = open_rate('l:' .. take(), take(), { take_number(), take_number() }, take_number())
local cost, patience = take_number(), take_number()
local wait = cost > 0 and meter.wait(cost) or 0
local spends = wait <= patience or patience < 0
if spends then
  meter.spend(cost, wait)
end
local left = min(meter.capacity, max(0, meter.left - (spends and cost or 0)))
return { spends and '1' or '0', format('%.17g', wait), format('%.6f', left) }
