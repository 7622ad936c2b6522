-- Reads one queue at one instant.
-- Arguments: queue; the age from which a tenant is late; how many of the oldest tenants to name.
-- Returns JSON:
--   now, record, counts   the record is JSON in its turn, and the counts are name, number, name, number
--   late, oldest          of the tenants that go by the queue's age: how many are late; tenant, time, ...
--   own_late, own_oldest  the same for those that have an `alert_age` of their own
--   late_at               when the first of those is late: tenant, time, tenant, time
--   slots                 '' or 'room free', as `records/capacity.lua` has it
--   due_count, due        tasks that are due but still in the schedule; the tenants and times of the first
--   shed                  the tenants that have shed the most: tenant, level, tenant, level
--   tenant_count, reports
local keys = require('call.keys')
local util = require('call.util')
local describing = require('records.describing')
local queues = require('records.queue')

local call, int = redis.call, util.int

return function(ctx, args)
  local q, last = queues.load(ctx, args[1]), args[3] - 1
  local function key(part)
    return keys.of_queue(q.key, part)
  end
  local due = call('ZRANGEBYSCORE', key('scheduled'), '-inf', int(ctx.now), 'WITHSCORES', 'LIMIT', 0, 100)
  for i = 1, #due, 2 do
    due[i] = string.match(due[i], '^%S+ (%S+)')
  end
  return cjson.encode({
    now = ctx.now, record = describing.as_json(q), counts = call('HGETALL', key('counts')),
    late = call('ZCOUNT', key('oldest'), '-inf', int(ctx.now - args[2])),
    oldest = call('ZRANGE', key('oldest'), 0, last, 'WITHSCORES'),
    own_late = call('ZCOUNT', key('late-at'), '-inf', int(ctx.now)),
    own_oldest = call('ZRANGE', key('own-oldest'), 0, last, 'WITHSCORES'),
    late_at = call('ZRANGE', key('late-at'), 0, last, 'WITHSCORES'),
    slots = call('HGET', key('slots'), '*') or '',
    due_count = call('ZCOUNT', key('scheduled'), '-inf', int(ctx.now)), due = due,
    tenant_count = math.max(0, call('HLEN', q.key) - 1 - call('ZCARD', key('debtors'))),
    shed = call('ZREVRANGE', key('shed'), 0, last, 'WITHSCORES'), reports = call('LLEN', key('reports')),
  })
end
