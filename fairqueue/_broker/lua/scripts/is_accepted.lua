-- For a publish that a full Redis turned away: an earlier try of it may have been accepted.
-- Arguments: its sender and number. Returns 0 if not, else 1 or the id of the task that it was merged into.
local senders = require('records.sender')

return function(ctx, args)
  local is_repeat, merged_into = senders.is_repeat(ctx, args[1], tonumber(args[2]))
  if not is_repeat then
    return 0
  end
  return merged_into ~= '' and merged_into or 1
end
