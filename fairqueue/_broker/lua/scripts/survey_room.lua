-- What a shard can spare of a queue's bound, in the units of `limits/room.lua`.
-- Arguments: the queue; the measure; '1' if it is for a small tenant; an amount that is asked of the shard.
-- Returns {its units, those to spare, the same after that amount, the units of all shards, its hash `room`}.
local keys = require('call.keys')
local queues = require('records.queue')
local bounds = require('limits.bounds')
local room = require('limits.room')

return function(ctx, args)
  local q, measure, is_small = queues.load(ctx, args[1]), args[2], args[3] == '1'
  return {
    room.units(ctx, q.name, measure), bounds.spare_units(ctx, q, measure, is_small, 0),
    bounds.spare_units(ctx, q, measure, is_small, tonumber(args[4])), room.whole(ctx),
    redis.call('HGETALL', keys.room(ctx, q.name)),
  }
end
