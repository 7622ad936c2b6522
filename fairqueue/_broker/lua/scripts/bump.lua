-- Makes a waiting task due, and first in its tenant's line. Arguments: its id. Returns 1, or 0 if none waits.
local by_id = require('life.by_id')
local commit = require('life.commit')
local waiting = require('life.waiting')

return function(ctx, args)
  local task = by_id.find(ctx, args[1])
  if not (task and waiting.is_waiting(task)) then
    return 0
  end
  waiting.bump(ctx, task)
  commit.save_all(ctx)
  return 1
end
