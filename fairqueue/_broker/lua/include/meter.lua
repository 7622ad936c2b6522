-- The one shape of the five rate algorithms and of quotas. Opening a meter writes nothing.
--   meter.capacity     the most cost that can pass at once
--   meter.left         the cost that could pass now
--   meter.wait(cost)   milliseconds until `cost` (at most the capacity) can pass
--   meter.spend(cost, after)  charges it, into debt if need be, as of `after` milliseconds from now
-- A negative cost is a refund. State lives only as long as it differs from a fresh meter's.
--@include base

local EPSILON = 1e-9
local exact_now = now_us / 1000

local function read_numbers(key)
  local numbers = {}
  for word in string.gmatch(call('GET', key) or '', '%S+') do
    numbers[#numbers + 1] = tonumber(word)
  end
  return numbers[1], numbers[2], numbers[3]
end

local function write_numbers(key, lasts, a, b, c)
  call('SET', key, format('%.17g %.17g %.17g', a, b or 0, c or 0))
  expire_in(key, min(max(lasts, 0), 1e13))
end
