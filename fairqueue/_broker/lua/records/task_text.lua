-- A task as one piece of text, which is how the dead list holds it:
--   queue owner lane due seq deadline cost tries flags item id name payload
-- `item` is '-' for none. The other fields are those of `records/task.lua`. The task's `flow` is left
-- out, and the worker that fetches it again works that out from its arguments.
local util = require('call.util')
local tasks = require('records.task')

local task_text = {}

function task_text.write(ctx, task)
  local flags, lane = tasks.flags_of(task), string.gsub(task.lane, '!', '')
  lane = string.gsub(lane, '^%D', '0') -- A bump ends here.
  return string.format('%s %s %s %d %d %d %.14g %d %d %s %s %s ', task.queue, util.owner_of(task), lane,
    task.due, task.seq, task.deadline, task.cost, task.tries, flags, task.item or '-', tasks.id_of(task),
    task.name) .. tasks.read_payload(ctx, task)
end

-- A task that is not stored yet, from the text at this position. Nil if that is no task.
function task_text.read(text, at, keeps_item)
  local queue, owner, lane, due, deadline, cost, tries, flags, item, id, name, payload_at =
    string.match(text, '^(%S+) (%S+) (%S+) (%d+) %d+ (%d+) (%S+) (%d+) (%d) (%S+) (%S+) (%S+) ()', at)
  if not queue then
    return nil
  end
  local tenant, member = util.split_owner(owner)
  local task = {
    id = id, queue = queue, tenant = tenant, member = member, lane = lane, name = name,
    item = keeps_item and item ~= '-' and item,
    due = tonumber(due), deadline = tonumber(deadline), seq = 0, tries = tonumber(tries),
    cost = tonumber(cost),
  }
  tasks.set_flags(task, tonumber(flags))
  tasks.set_payload(task, string.sub(text, payload_at))
  return task
end

return task_text
