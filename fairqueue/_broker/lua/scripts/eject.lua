-- Moves waiting tasks that the caller has read to the stock Celery lists.
-- Arguments: any number of: ref, seq, the list's key, the stock message.
-- Returns how many it moved. It skips a task that has started or ended since it was read, and drops an
-- item whose fan-out has been stopped.
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local charges = require('limits.charges')
local route = require('flow.route')
local commit = require('life.commit')
local dropping = require('life.dropping')
local runs = require('life.runs')
local waiting = require('life.waiting')

return function(ctx, args)
  local moved = 0
  for at = 1, #args, 4 do
    local task = tasks.load(ctx, args[at])
    local is_there = task and waiting.is_waiting(task) and task.seq == tonumber(args[at + 1])
    local run = is_there and task.item and runs.of_item(ctx, task.item)
    local stop_reason = run and runs.stop_reason(ctx, run.state)
    if stop_reason then
      waiting.take_out(ctx, task, function(t)
        dropping.drop(ctx, t, task, stop_reason)
      end)
    elseif is_there then
      waiting.take_out(ctx, task, function(t)
        redis.call('LPUSH', args[at + 2], args[at + 3])
        tasks.delete(ctx, task.ref, task.overflow_size)
        route.leave(ctx, task)
        queues.count(t.q, 'ejected')
        member_records.adjust(ctx, t, task.member, 'tasks', -1)
        charges.close(ctx, t, 'ejected', charges.has(task, 'refund_on') and task.ref)
      end)
      if task.item then
        runs.release_item(ctx, task.item, 'n')
      end
      moved = moved + 1
    end
  end
  commit.save_all(ctx)
  return moved
end
