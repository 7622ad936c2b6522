-- For a publish that a full Redis turned away: an earlier try of it may have been accepted.
-- Arguments: its sender and number. Returns 1 if so, else 0.
local senders = require('records.sender')

return function(ctx, args)
  return senders.is_repeat(ctx, args[1], tonumber(args[2])) and 1 or 0
end
