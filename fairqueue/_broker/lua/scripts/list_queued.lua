-- Lists one queue's queued and held tasks. `reading/search.lua` has the arguments and the result.
local queues = require('records.queue')
local search = require('reading.search')
local walking = require('reading.walking')

return function(ctx, args)
  local s = search.begin(ctx, args)
  local q = queues.load(ctx, s.queue)
  local has_none = q.queued == 0 or s.state == 'held' and q.held == 0 and not q.is_paused
  return search.finish(s, not has_none and walking.walk(ctx, s, q))
end
