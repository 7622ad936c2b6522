-- Finds a task that waits or runs. Arguments: its id; '1' to read all of its payload.
-- Returns {now}, or {now, its state, its ref, its record, when it is due, its overflow, JSON}:
--   position     how many of its tenant's tasks are to start first
--   lane         the one that it, its strand or its held member stands in
--   in_strand    how many of those are in its strand; `at` is the copy that this waits at
--   in_member    how many of those are its member's
--   turn         how many tenants go before its own
local keys = require('call.keys')
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local by_id = require('life.by_id')
local waiting = require('life.waiting')
local lines = require('reading.lines')
local position = require('reading.position')

local function describe_queued(ctx, t, task)
  local count, in_strand, in_member, s = position.of(ctx, t, task)
  local facts = { position = count, lane = s and s.state.lane or task.lane, in_strand = in_strand }
  facts.in_member, facts.at = in_member, s and s.state.at or nil
  local m = task.member and tenants.line_of(facts.lane) == '' and member_records.peek(ctx, t, task.member)
  if m and m.listed_lane == tenants.HELD_MEMBERS then
    facts.lane = tenants.HELD_MEMBERS
  end
  facts.turn = redis.call('ZRANK', keys.ready(t.q.key, ''), t.id) or nil
  return facts
end

return function(ctx, args)
  local task = by_id.find(ctx, args[1])
  if not task then
    return { ctx.now }
  end
  local t = tenants.peek(ctx, queues.load(ctx, task.queue), task.tenant)
  local state, due, facts = 'running', task.due, {}
  if task.state == tasks.SCHEDULED then
    due = waiting.scheduled_for(t.q, task) or due
    state = due > ctx.now and 'scheduled' or lines.state_in(ctx, t)
    facts.position = due <= ctx.now and t.queued or nil
  elseif task.state == tasks.QUEUED then
    facts = describe_queued(ctx, t, task)
    state = lines.state_in(ctx, t, facts.lane)
  end
  local overflow = args[2] == '1' and tasks.read_overflow(ctx, task) or ''
  return { ctx.now, state, task.ref, tasks.pack(task), due, overflow, cjson.encode(facts) }
end
