-- Tells a dead holder from a Redis that was away.
--@include rules

-- Live processes call this at least three times a lease. After a longer silence nobody could
-- have renewed, so everybody gets one whole lease before anything is reaped.
local function may_reap()
  local beat = call('HMGET', META, 'beat', 'grace')
  local grace = tonumber(beat[2]) or 0
  if now - (tonumber(beat[1]) or 0) > rules.lease / 2 then
    grace = now + rules.lease
  end
  call('HSET', META, 'beat', int(now), 'grace', int(grace))
  return now >= grace
end
