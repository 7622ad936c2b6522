-- One side of a move of units between two shards, as `limits/room.lua` explains it.
-- Arguments: the queue; the measure; '1' if it is for a small tenant; then any number of:
--   step    'lend' gives as much as can be spared; 'gave' and 'received' note what the peer has recorded
--   peer    the other shard
--   total   what the total between the two is to be
-- Returns the last step's total as it now is.
local queues = require('records.queue')
local bounds = require('limits.bounds')
local room = require('limits.room')

return function(ctx, args)
  local queue, measure, is_small, total = args[1], args[2], args[3] == '1', nil
  for at = 4, #args, 3 do
    local step = args[at]
    local most = step == 'lend' and bounds.spare_units(ctx, queues.load(ctx, queue), measure, is_small, 0)
    local side = step == 'received' and '<' or '>'
    total = room.raise(ctx, queue, measure, side, args[at + 1], tonumber(args[at + 2]), most)
  end
  return total
end
