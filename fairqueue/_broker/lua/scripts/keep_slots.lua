-- A worker's regular call for its queues that keep slots. It lists its slots, and takes out silent workers.
-- Arguments: the worker; how long it is listed for; its slots and those queues, as `fetch` takes them.
-- A worker that leaves a queue gives 0 slots. On a Cluster it adds how many leases it has.
-- Returns for each queue: its name, and the slots and the free slots of its other workers.
local capacity = require('records.capacity')
local keeping = require('fairness.keeping')
local commit = require('life.commit')

return function(ctx, args)
  local lasts, reply = tonumber(args[2]), {}
  for _, slots in ipairs(keeping.open(ctx, args[1], args[3], 0, tonumber(args[4] or ''))) do
    local q = slots.q
    -- On a Cluster the workers see a change for themselves, and one would be woken by its own.
    q.wakes = capacity.save(ctx, slots, lasts) and q.queued > q.held and not ctx.keys.shard
    reply[#reply + 1] = { q.name, slots.room - slots.own_room, slots.free - slots.own_free }
    if slots.own_room > 0 then
      capacity.forget_silent(ctx, q, lasts)
    end
  end
  commit.save_all(ctx)
  return reply
end
