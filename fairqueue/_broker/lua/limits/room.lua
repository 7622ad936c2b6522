-- On a Cluster, each shard owns a part of a queue's bound, and admits only what fits that. So the bound
-- holds with no shared count. A part is a number of units, at first the same for all, so a changed bound
-- rescales every part. `room.py` moves units to a shard that lacks them.
--
-- A `measure` is 'queue_full' for tasks or 'queue_bytes' for bytes. The hash `room` of a queue has:
--   MEASURE      the shard's units, once any have moved
--   MEASURE>N    all that it has ever given to shard N
--   MEASURE<N    all that it has ever received from shard N
-- Those totals only grow, so a move may be repeated, and either side can be mended from the other. The hash
-- is never deleted, since the other shards' must agree with it.
local keys = require('call.keys')
local util = require('call.util')

local call, floor = redis.call, math.floor

-- Every number up to 16 divides it, so that a tiny bound loses nothing to rounding. Another may lose one.
local UNITS_EACH = 720720 * 1000
-- The totals wrap around here, where Lua's numbers are still exact.
local WRAP = 2 ^ 50

local room = {}

function room.whole(ctx)
  return UNITS_EACH * ctx.rules.shards
end

function room.units(ctx, queue, measure)
  return tonumber(call('HGET', keys.room(ctx, queue), measure) or UNITS_EACH)
end

local function worth(ctx, units, bound)
  return floor(bound * units / room.whole(ctx))
end

-- Every shard keeps an even part of the bound's last tenth from large tenants, its own and the others'.
-- So its small tenants still have room while the shard of a flood is down.
local function kept_units(bound, is_small)
  return (is_small or bound < 10) and 0 or floor(UNITS_EACH * floor(bound / 10) / bound)
end

-- How much this shard may hold after it has admitted such a tenant's work.
function room.limit(ctx, queue, measure, bound, is_small)
  return worth(ctx, room.units(ctx, queue, measure) - kept_units(bound, is_small), bound)
end

-- The fewest units whose limit is this amount, or more than there are.
function room.units_for(ctx, amount, bound, is_small)
  if amount > bound then
    return room.whole(ctx) + 1
  elseif amount <= 0 then
    return kept_units(bound, is_small)
  end
  local units = math.ceil(amount * room.whole(ctx) / bound)
  return kept_units(bound, is_small) + (worth(ctx, units, bound) < amount and units + 1 or units)
end

-- Raises the total of what was given to a peer ('>') or received from it ('<'), by `most` at most.
-- Returns that total.
function room.raise(ctx, queue, measure, side, peer, total, most)
  local key, field = keys.room(ctx, queue), measure .. side .. peer
  local before = tonumber(call('HGET', key, field) or 0)
  local more = (total - before) % WRAP
  more = more < WRAP / 2 and math.min(more, most or more) or 0
  if more <= 0 then
    return before
  end
  local units = room.units(ctx, queue, measure) + (side == '<' and more or -more)
  local after = (before + more) % WRAP
  call('HSET', key, field, util.int(after), measure, util.int(units))
  return after
end

return room
