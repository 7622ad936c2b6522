-- Stops or resumes the starting of a queue's tasks. Arguments: queue; '1' to pause.
local queues = require('records.queue')
local commit = require('life.commit')

return function(ctx, args)
  local q = queues.load(ctx, args[1])
  q.is_paused = args[2] == '1'
  q.wakes = not q.is_paused
  commit.save_all(ctx)
end
