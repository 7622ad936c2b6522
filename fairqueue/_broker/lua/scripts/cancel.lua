-- Revokes one waiting task that has this id. Unlike `revoke`, it remembers nothing for a later task.
-- Arguments: the id. Returns {its ref, its record as it was, 1 if the id has another that waits}, or {}.
local tasks = require('records.task')
local by_id = require('life.by_id')
local commit = require('life.commit')
local dropping = require('life.dropping')
local waiting = require('life.waiting')

local function find_waiting(ctx, id)
  local task = by_id.find(ctx, id)
  return task and waiting.is_waiting(task) and task
end

return function(ctx, args)
  local task = find_waiting(ctx, args[1])
  if not task then
    return {}
  end
  local record = tasks.pack(task)
  waiting.take_out(ctx, task, function(t)
    dropping.drop(ctx, t, task, 'revoked')
  end)
  commit.save_all(ctx)
  return { task.ref, record, find_waiting(ctx, args[1]) and 1 or 0 }
end
