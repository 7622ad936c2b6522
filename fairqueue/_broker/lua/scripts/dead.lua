-- Takes a task off the dead list. Arguments: its id; '1' to accept it again, with no deadline or charge.
-- Returns 1, or 0 if there is no such task.
local member_records = require('records.member')
local tasks = require('records.task')
local tenants = require('records.tenant')
local commit = require('life.commit')
local dead_list = require('life.dead_list')
local waiting = require('life.waiting')

return function(ctx, args)
  if redis.call('HEXISTS', ctx.keys.dead, args[1]) == 0 then
    return 0
  end
  local task = args[2] == '1' and dead_list.read(ctx, args[1])
  dead_list.remove(ctx, args[1])
  if task then
    local t = tenants.owner_of(ctx, task)
    task.due, task.deadline, task.tries, task.is_redelivered = ctx.now, 0, 0, false
    task.is_deferred, task.billing = false, { is_retry = true, is_free = true }
    tasks.repack_tail(task)
    t.q.accepted = t.q.accepted + 1
    member_records.adjust(ctx, t, task.member, 'tasks', 1)
    waiting.store(ctx, t, task)
    commit.save_all(ctx)
  end
  return 1
end
