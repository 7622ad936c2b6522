-- Moves a fan-out on, after an optional change to it.
-- Arguments: the run's id, and one of
--   'step'
--   'cancel'
--   'settle', position, result   an item's status and value, unless it has one
--   'sent'                       the run's `then` has been enqueued
-- Returns 'more' if it has more to do now, else 'done'.
local keys = require('call.keys')
local commit = require('life.commit')
local runs = require('life.runs')

return function(ctx, args)
  local run, change = runs.load(ctx, args[1]), args[2]
  if not run then
    return 'done'
  elseif change == 'cancel' then
    run.state.cancelled = true
  elseif change == 'settle' then
    runs.settle(ctx, run, args[3], args[4])
  elseif change == 'sent' then
    redis.call('DEL', keys.run(ctx, run.id, 'then'))
    if run.state.part then
      run.state.part.news = nil -- It is sent again, and the whole then finds that it may close.
    end
  end
  return commit.save_all(ctx) and 'more' or 'done'
end
