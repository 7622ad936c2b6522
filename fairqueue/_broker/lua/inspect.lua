-- Reads one queue at one instant, and writes nothing.
-- Arguments: queue; the age from which a tenant is late; how many of the oldest tenants to name.
-- Returns {now, state, counters, late tenants, oldest tenants with their times, tasks that are due
--   but still in the schedule, the first of those with their times, tenants with work, the most
--   shed tenants, reports waiting}.
--@include base

local key = P .. 'q:' .. take()
local late_by, most = int(now - take_number()), take_number()
local due = call('ZRANGEBYSCORE', key .. ':scheduled', '-inf', int(now), 'WITHSCORES', 'LIMIT', 0, 100)
for i = 1, #due, 2 do
  due[i] = match(due[i], '^%S+ %S+ (%S+)')
end
return {
  now, call('GET', key) or '{}', call('HGETALL', key .. ':counts'),
  call('ZCOUNT', key .. ':oldest', '-inf', late_by),
  call('ZRANGE', key .. ':oldest', 0, most - 1, 'WITHSCORES'),
  call('ZCOUNT', key .. ':scheduled', '-inf', int(now)), due,
  call('HLEN', key .. ':tenants') - call('ZCARD', key .. ':debtors'),
  call('ZREVRANGE', key .. ':shed', 0, most - 1), call('LLEN', key .. ':reports'),
}
