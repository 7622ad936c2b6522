-- The tasks that have an id. There are several while a retry waits for its first try to end, or if a
-- caller gives one id again.
local keys = require('call.keys')
local tasks = require('records.task')
local waiting = require('life.waiting')

-- It compares the first few, and reads on only while all that it has met are running.
local COMPARED, MOST_COPIES = 20, 500

local by_id = {}

-- The one that waits and is due first, or else one that runs. Nil if there is neither.
function by_id.find(ctx, id)
  local refs, waits, runs = redis.call('SRANDMEMBER', keys.copies(ctx, id), MOST_COPIES), nil, nil
  table.insert(refs, 1, id)
  for at, ref in ipairs(refs) do
    if waits and at > COMPARED then
      break
    end
    local task = tasks.load(ctx, ref)
    if task and waiting.is_waiting(task) then
      waits = waits and waits.due <= task.due and waits or task
    elseif task and task.state == tasks.RUNNING then
      runs = task
    end
  end
  return waits or runs
end

return by_id
