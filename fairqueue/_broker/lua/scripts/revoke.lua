-- Ends every waiting task that has one of these ids. An id that no waiting task has, or that a running
-- one has, is remembered for the next task to join a queue with it.
-- Arguments: the cursor that the last call returned, at first ''; the ids.
-- Returns {how many of the ids are done, the cursor over the next one's copies}.
local commit = require('life.commit')
local dropping = require('life.dropping')
local revoking = require('life.revoking')

return function(ctx, args)
  local cursor, done = args[1], 0
  dropping.forget_old_revokes(ctx, 2 * #args)
  while args[done + 2] and ctx.budget > 0 do
    cursor = revoking.revoke_id(ctx, args[done + 2], cursor)
    if cursor == '' then
      done = done + 1
    end
  end
  commit.save_all(ctx)
  return { done, cursor }
end
