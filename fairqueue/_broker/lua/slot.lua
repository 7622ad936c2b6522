-- An `fq.slot` caller at a resource. A caller is named process.number.
-- Arguments: resource, and one of
--   'enter', caller    take a slot, or a place in the waiting room; repeat it to keep that place
--   'renew', callers
--   'leave', caller, outcome, microseconds held, holders at its start, pause
-- 'enter' returns {'in', holders}, {'wait', milliseconds until it should ask again} or {'full', 0}.
--@include offers
--@include outage
--@include releases

local ALIVE_MS = 5000
write_even_if_full()
local r, action = load_resource(take()), take()
if not r then
  return { 'in', 0 }
end
local waiting, alive, holders = r.key .. ':waiting', r.key .. ':alive', r.key .. ':holders'

local function give_up_place(caller)
  call('ZREM', waiting, caller)
  call('ZREM', alive, caller)
end

local function enter(caller)
  if not call('ZSCORE', holders, caller) then
    r.state.arrivals = (r.state.arrivals or 0) % 1e12 + 1
    call('ZADD', waiting, 'NX', int(r.state.arrivals), caller)
    call('ZADD', alive, int(now + ALIVE_MS), caller)
    join_line(r, CALLERS)
  end
  local _, again = offer(r)
  if call('ZSCORE', holders, caller) then
    call('ZADD', holders, int(now + rules.lease), caller)
    return { 'in', r.in_use }
  elseif call('ZRANK', waiting, caller) >= r.rules.max_waiting then
    give_up_place(caller)
    return { 'full', 0 }
  end
  r.state.full_at = now
  return { 'wait', ceil(min(1000, rules.lease / 4, again and max(1, again - now) or 1000)) }
end

local reply
if action == 'leave' then
  local caller, outcome, took_us = take(), take(), take_number()
  give_up_place(caller)
  if call('ZSCORE', holders, caller) then
    release(r, caller, { outcome = outcome, started = now - floor(took_us / 1000), took_us = took_us,
      in_flight = take_number(), pause = take_number() })
  end
else
  for _, caller in ipairs(due_members(alive, now, 20)) do
    give_up_place(caller)
  end
  -- Callers may come so seldom that each meets a silence. A holder that had lapsed before it is dead.
  local reaps, silent_since = may_reap()
  if action == 'renew' then
    for caller in take do
      call('ZADD', holders, 'XX', int(now + rules.lease), caller)
    end
  end
  for _, holder in ipairs(due_members(holders, reaps and now or silent_since or 0, 20)) do
    release(r, holder, { outcome = 'lapsed' })
  end
  reply = action == 'enter' and enter(take()) or nil
end
save_resources()
return reply
