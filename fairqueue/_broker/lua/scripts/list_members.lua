-- Lists some of a tenant's members that have work in a queue.
-- Arguments: queue; tenant; a cursor, at first '0'; a pattern for their names; about how many to look at.
-- Returns {now, the cursor, which is '0' again at the end,
--          and for each: its name, its tasks, those that run, since when it waits or 0, 1 if it is held}.
local keys = require('call.keys')
local member_records = require('records.member')
local queues = require('records.queue')
local tenants = require('records.tenant')

return function(ctx, args)
  local t = tenants.peek(ctx, queues.load(ctx, args[1]), args[2])
  local page = redis.call('HSCAN', keys.members(t.q.key, t.id), args[3], 'MATCH', args[4], 'COUNT', args[5])
  local reply = { ctx.now, page[1] }
  for at = 1, #page[2], 2 do
    local m = page[2][at] ~= member_records.TEAM_FIELD and member_records.peek(ctx, t, page[2][at])
    if m and m.tasks > 0 then
      local since = m.listed_lane == tenants.MEMBERS and math.max(m.listed_due, t.since) or 0
      local is_held = m.listed_lane == tenants.HELD_MEMBERS
      reply[#reply + 1] = { m.name, m.tasks, m.running, since, is_held and 1 or 0 }
    end
  end
  return reply
end
