-- A fan-out finishes in the store where it began, since its caller waits for it there. So a shard goes on
-- starting tasks for as long as a move keeps meeting items in it. The hash `move` has `item_met_at`.
local util = require('call.util')

local call = redis.call

local REMEMBERED_MS = 5000

local fan_outs = {}

function fan_outs.note_met(ctx)
  if not ctx.has_met_item then
    ctx.has_met_item = true
    call('HSET', ctx.keys.move, 'item_met_at', util.int(ctx.now))
    call('HDEL', ctx.keys.meta, '2:moving_until')
  end
end

function fan_outs.are_unfinished(ctx)
  local met_at = call('HGET', ctx.keys.move, 'item_met_at')
  return met_at and math.abs(ctx.now - met_at) < REMEMBERED_MS
end

return fan_outs
