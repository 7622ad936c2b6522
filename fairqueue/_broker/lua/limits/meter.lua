-- The one shape of the five rate algorithms and of quotas. Opening a meter writes nothing.
--   meter.capacity            the most cost that can pass at once
--   meter.left                the cost that could pass now
--   meter.wait(cost)          milliseconds until `cost` (at most the capacity) can pass
--   meter.spend(cost, after)  charges it, into debt if need be, as of `after` milliseconds from now
-- A negative cost is a refund. State lives only as long as it differs from a fresh meter's.
local util = require('call.util')

local call, format = redis.call, string.format

local meter = { EPSILON = 1e-9 }

-- Up to three numbers of state. What was written before the clock was set back is forgotten, or the
-- meter would refuse everything until that time came again.
function meter.read(ctx, key)
  local a, b, c, written_at = string.match(call('GET', key) or '', '^(%S+) (%S+) (%S+) ?(%d*)')
  if not a or util.is_from_the_future(ctx, tonumber(written_at)) then
    return nil
  end
  return tonumber(a), tonumber(b), tonumber(c)
end

-- `is_timeless` is for state that stays true when the clock is set back.
function meter.write(ctx, key, lasts, a, b, c, is_timeless)
  c = c or 0
  -- Formatting whole numbers as such is several times as quick.
  local is_whole = b % 1 == 0 and c % 1 == 0 and b < 1e17 and c < 1e17
  local form = is_whole and (a % 1 == 0 and a * a < 1e34 and '%d %d %d %d' or '%.17g %d %d %d')
  local state = format(form or '%.17g %.17g %.17g %d', a, b, c, is_timeless and 0 or ctx.now)
  call('SET', key, state, 'PX', util.lifetime(ctx, lasts < 0 and 0 or lasts > 1e13 and 1e13 or lasts))
end

return meter
