-- Some of a queue's waiting tasks, each lane's in order, for `eject` to move.
-- Arguments: queue; the cursor that the last call returned, at first '0'.
-- Returns {the cursor, which stays until those tasks are gone and is '' at the end,
--          and for each task: its ref, its record, its overflow}.
local keys = require('call.keys')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local commit = require('life.commit')
local lanes = require('life.lanes')
local waiting = require('life.waiting')

local call = redis.call

local MOST_TASKS, SCHEDULE = 64, 'schedule'

local function add(ctx, reply, task)
  if task and waiting.is_waiting(task) and (#reply == 1 or ctx.budget > 0 and #reply < 3 * MOST_TASKS) then
    local last = #reply
    reply[last + 1], reply[last + 2] = task.ref, tasks.pack(task)
    reply[last + 3] = tasks.read_overflow(ctx, task)
  end
end

local function add_lanes(ctx, reply, t)
  -- Half of the budget is kept for their payloads.
  local reserve = ctx.budget / 2
  ctx.budget = ctx.budget - reserve
  local found = lanes.first_tasks(ctx, t, 32, {})
  ctx.budget = math.max(0, ctx.budget) + (found[1] and reserve or ctx.budget > 0 and reserve or 0)
  for _, task in ipairs(found) do
    add(ctx, reply, task)
  end
end

return function(ctx, args)
  local q, reply = queues.load(ctx, args[1]), { args[2] }
  if args[2] == SCHEDULE then
    for _, member in ipairs(call('ZRANGE', keys.of_queue(q.key, 'scheduled'), 0, MOST_TASKS - 1)) do
      add(ctx, reply, tasks.load(ctx, waiting.ref_in(member)))
    end
    reply[1] = reply[2] and SCHEDULE or ''
    return reply
  end
  local page = call('HSCAN', q.key, args[2], 'COUNT', '10')
  for i = 1, #page[2], 2 do
    if page[2][i] ~= queues.FIELD and ctx.budget > 0 then
      add_lanes(ctx, reply, tenants.peek(ctx, q, page[2][i]))
    end
  end
  if not reply[2] and ctx.budget > 0 then
    reply[1] = page[1] == '0' and SCHEDULE or page[1]
  end
  commit.save_all(ctx)
  return reply
end
