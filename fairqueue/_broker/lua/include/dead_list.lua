-- The dead list, which keeps the newest tasks that were given up.
--   dead  time reason parcel
--@include arrivals

local DEAD, DEAD_TIMES = P .. 'dead', P .. 'dead-times'
local MAX_DEAD, MAX_DEAD_BYTES = 10000, 256 * 2 ^ 20

local function remove_dead(id)
  call('HINCRBY', META, 'dead_bytes', int(-#(call('HGET', DEAD, id) or '')))
  call('HDEL', DEAD, id)
  call('ZREM', DEAD_TIMES, id)
end

local function bury(lease, reason)
  local id = lease.task.id ~= '-' and lease.task.id or lease.id
  local stored = now .. ' ' .. reason .. ' ' .. parcel_of(lease.t, lease.lane, lease.task)
  remove_dead(id)
  call('HSET', DEAD, id, stored)
  call('ZADD', DEAD_TIMES, int(now), id)
  local is_too_large = call('HINCRBY', META, 'dead_bytes', #stored) > MAX_DEAD_BYTES
  for _ = 1, is_too_large and 4 or 1 do
    local size = call('ZCARD', DEAD_TIMES)
    if size > (is_too_large and 1 or MAX_DEAD) then
      remove_dead((first(DEAD_TIMES)))
    end
  end
  count(lease.t.q, 'dead')
  report(lease.t.q, reason, parcel_of(lease.t, lease.lane, lease.task))
end
