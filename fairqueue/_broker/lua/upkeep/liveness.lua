-- Tells a dead holder from a Redis that was away, or whose clock was set.
local util = require('call.util')

local call = redis.call

local liveness = {}

-- Live processes call this at least three times a lease. After a longer silence nobody could have
-- renewed, so everybody gets one whole lease before anything is reaped. A clock that is set ahead looks
-- like such a silence. One that is set back leaves expiries too far ahead, which the caller pulls back.
--
-- Returns `may_reap`; `silent_since` if this call ended a silence; and `was_set_back` for two leases
-- after `set_back_at`.
function liveness.observe(ctx)
  local now, lease = ctx.now, ctx.rules.lease
  local stored = call('HMGET', ctx.keys.meta, '2:beat', '2:grace', '2:set_back')
  local beat, grace, set_back = tonumber(stored[1]) or 0, tonumber(stored[2]) or 0, tonumber(stored[3]) or 0
  local was_silent = now - beat > lease / 2
  if util.is_from_the_future(ctx, beat) then
    grace, set_back = now + lease, now
  elseif was_silent then
    grace = now + lease
  end
  call('HSET', ctx.keys.meta, '2:beat', util.int(now), '2:grace', util.int(grace),
    '2:set_back', util.int(set_back))
  return {
    may_reap = now >= grace, silent_since = was_silent and beat, was_set_back = now - set_back < 2 * lease,
    set_back_at = set_back,
  }
end

function liveness.has_just_been_observed(ctx)
  local since = ctx.now - (call('HGET', ctx.keys.meta, '2:beat') or 0)
  return since > 0 and since < 100
end

return liveness
