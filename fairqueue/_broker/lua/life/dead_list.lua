-- The dead list, which keeps the newest tasks that were given up.
-- Each is its time of death, the reason, and then the text of `records/task_text.lua`.
local util = require('call.util')
local queues = require('records.queue')
local tasks = require('records.task')
local task_text = require('records.task_text')
local reports = require('life.reports')

local call = redis.call

local MOST_TASKS, MOST_BYTES = 10000, 256 * 2 ^ 20

local dead_list = {}

function dead_list.remove(ctx, id)
  local size = call('HSTRLEN', ctx.keys.dead, id)
  if size > 0 then
    call('HINCRBY', ctx.keys.meta, 'dead_bytes', util.int(-size))
    call('HDEL', ctx.keys.dead, id)
  end
  call('ZREM', ctx.keys.dead_times, id)
end

function dead_list.add(ctx, id, stored)
  dead_list.remove(ctx, id)
  call('HSET', ctx.keys.dead, id, stored)
  call('ZADD', ctx.keys.dead_times, string.match(stored, '^%d+'), id)
  local is_too_large = call('HINCRBY', ctx.keys.meta, 'dead_bytes', #stored) > MOST_BYTES
  for _ = 1, is_too_large and 4 or 1 do
    if call('ZCARD', ctx.keys.dead_times) > (is_too_large and 1 or MOST_TASKS) then
      dead_list.remove(ctx, (util.first(ctx.keys.dead_times)))
    end
  end
end

-- The task, as one that is not stored yet. Its fan-out has counted it as failed, so it is no item now.
function dead_list.read(ctx, id)
  local stored = call('HGET', ctx.keys.dead, id)
  return stored and task_text.read(stored, string.match(stored, '^%S+ %S+ ()'), false)
end

-- `reason` is 'dead' or 'undecodable'. A message that has no id is listed under `name`.
function dead_list.bury(ctx, t, task, reason, name)
  local id = tasks.id_of(task) ~= '-' and tasks.id_of(task) or name
  local stored = string.format('%d %s ', ctx.now, reason) .. task_text.write(ctx, task)
  dead_list.add(ctx, id, stored)
  queues.count(t.q, 'dead')
  reports.add_task(ctx, t, task, reason)
  ctx.budget = ctx.budget - #stored / 4096
end

return dead_list
