-- Tells a dead holder from a Redis that was away.
--@include rules

-- Live processes call this at least three times a lease. After a longer silence nobody could
-- have renewed, so everybody gets one whole lease before anything is reaped.
-- The call that ends such a silence also learns when it began.
local function may_reap()
  local beat = call('HMGET', META, 'beat', 'grace')
  local last = tonumber(beat[1]) or 0
  local was_silent = now - last > rules.lease / 2
  local grace = was_silent and now + rules.lease or tonumber(beat[2]) or 0
  call('HSET', META, 'beat', int(now), 'grace', int(grace))
  return now >= grace, was_silent and last
end
