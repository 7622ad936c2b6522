-- An accepted task on its way into its tenant's lanes.
local dropping = require('life.dropping')
local runs = require('life.runs')
local waiting = require('life.waiting')

local arriving = {}

-- Stores the task, unless it is revoked or would be past its deadline when it falls due.
function arriving.store_or_drop(ctx, t, task)
  if task.deadline > 0 and task.deadline < task.due then
    dropping.drop(ctx, t, task, 'expired')
  elseif dropping.take_revoke(ctx, task) then
    dropping.drop(ctx, t, task, 'revoked')
  else
    waiting.store(ctx, t, task)
  end
end

function arriving.arrive(ctx, t, task)
  if task.item then
    runs.hold_item(ctx, task.item)
  end
  arriving.store_or_drop(ctx, t, task)
end

return arriving
