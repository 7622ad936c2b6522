-- The live slots of a queue that keeps some free. Each of its workers says how many it has, and its leases
-- say how many of those are in use, for whichever queue.
--
-- The hash `slots` has 'room free' for each worker, and their sums as the field '*'. A worker's entry lasts
-- until its time in `slot-times`.
local keys = require('call.keys')
local util = require('call.util')

local call, max = redis.call, math.max

local capacity = {}

local function parse(stored)
  local room, free = string.match(stored or '0 0', '^(%d+) (%d+)$')
  return tonumber(room), tonumber(free)
end

local function text(room, free)
  return string.format('%d %d', max(0, room), max(0, free))
end

-- The queue's `room` and `free` slots, with this worker's as they are given.
function capacity.load(q, worker_id, room, free)
  local key = keys.of_queue(q.key, 'slots')
  local stored = call('HMGET', key, '*', worker_id)
  local all_room, all_free = parse(stored[1])
  local old_room, old_free = parse(stored[2])
  return {
    q = q, key = key, worker_id = worker_id, stored = stored[2], own_room = room, own_free = free,
    room = all_room - old_room + room, free = all_free - old_free + free,
  }
end

function capacity.take_slot(slots)
  if slots.own_free > 0 then
    slots.own_free, slots.free = slots.own_free - 1, slots.free - 1
  end
end

-- `lasts` is nil to leave the time of an entry that exists. Returns true if the entry has changed.
function capacity.save(ctx, slots, lasts)
  local own = slots.own_room > 0 and text(slots.own_room, slots.own_free)
  local times = keys.of_queue(slots.q.key, 'slot-times')
  if own and (lasts or not slots.stored) then
    call('ZADD', times, util.int(ctx.now + (lasts or ctx.rules.lease)), slots.worker_id)
  elseif not own then
    call('ZREM', times, slots.worker_id)
  end
  if own and own ~= slots.stored then
    call('HSET', slots.key, '*', text(slots.room, slots.free), slots.worker_id, own)
  elseif slots.stored and not own and slots.room > 0 then
    call('HSET', slots.key, '*', text(slots.room, slots.free))
    call('HDEL', slots.key, slots.worker_id)
  elseif slots.stored and not own then
    call('DEL', slots.key)
  end
  return own ~= slots.stored
end

-- Takes out some workers that have fallen silent. `lasts` is how long any entry should have left.
function capacity.forget_silent(ctx, q, lasts)
  local times = keys.of_queue(q.key, 'slot-times')
  util.pull_back(times, ctx.now + 2 * lasts) -- The clock may have been set back.
  for _, worker_id in ipairs(util.members_up_to(times, ctx.now, 20)) do
    capacity.save(ctx, capacity.load(q, worker_id, 0, 0))
  end
end

function capacity.remove(q)
  call('UNLINK', keys.of_queue(q.key, 'slots'), keys.of_queue(q.key, 'slot-times'))
end

return capacity
