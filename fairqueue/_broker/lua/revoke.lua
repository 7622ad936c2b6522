-- Remembers revoked ids until their tasks reach the head. A revoke reaches tasks that are due up
-- to three hours (Celery's own memory) after the latest due time, and is kept a month past that.
-- Arguments: the task ids.
--@include base

local REACH_MS, KEPT_MS = 3 * 3600000, 30 * 86400000
write_even_if_full()
local key, horizon = P .. 'revoked', now
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  horizon = max(horizon, last_score(P .. 'q:' .. queue .. ':scheduled') or 0)
end
for _, id in ipairs(due_members(key, now - KEPT_MS, 2 * #ARGV)) do
  call('ZREM', key, id)
end
for id in take do
  call('ZADD', key, int(horizon + REACH_MS), id)
end
expire_in(key, (last_score(key) or now) - now + KEPT_MS)
call('HSET', META, 'revokes', 1)
