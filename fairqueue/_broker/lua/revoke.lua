-- Remembers revoked ids until their tasks reach the head. A revoke reaches tasks that are due up
-- to three hours (Celery's own memory) after the latest due time, and is kept a month past that.
-- Arguments: the task ids.
--@include base

local REACH_MS, KEPT_MS = 3 * 3600000, 30 * 86400000
write_even_if_full()
local key, horizon = P .. 'revoked', now
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  local last = call('ZRANGE', P .. 'q:' .. queue .. ':scheduled', -1, -1, 'WITHSCORES')
  horizon = max(horizon, tonumber(last[2]) or 0)
end
for _, id in ipairs(due_members(key, now - KEPT_MS, 2 * #ARGV)) do
  call('ZREM', key, id)
end
for id in take do
  call('ZADD', key, int(horizon + REACH_MS), id)
end
call('HSET', META, 'revokes', 1)
