-- The dead list, on its way out of one store and into another. `life/dead_list.lua` has its form.
local util = require('call.util')
local dead_list = require('life.dead_list')
local journal = require('move.journal')

local call = redis.call

-- The list's own bounds, which many shards' lists could pass together.
local MOST_TASKS, MOST_BYTES = 10000, 256 * 2 ^ 20

local dead = {}

-- The oldest go first. Returns 1 if there may be more.
function dead.send(ctx)
  while ctx.budget > 0 do
    local id = util.first(ctx.keys.dead_times)
    if not id then
      return 0
    end
    local stored = call('HGET', ctx.keys.dead, id) or ''
    local tenant = string.match(stored, '^%S+ %S+ %S+ ([^/ ]+)')
    dead_list.remove(ctx, id)
    if tenant then
      journal.add(ctx, { kind = 'dead', home = tenant, id = id }, stored)
    end
    ctx.budget = ctx.budget - 1 - #stored / 4096
  end
  return 1
end

function dead.add(ctx, head, stored)
  dead_list.remove(ctx, head.id)
  call('HSET', ctx.keys.dead, head.id, stored)
  call('ZADD', ctx.keys.dead_times, string.match(stored, '^%d+'), head.id)
  local is_too_large = call('HINCRBY', ctx.keys.meta, 'dead_bytes', #stored) > MOST_BYTES
  if call('ZCARD', ctx.keys.dead_times) > (is_too_large and 1 or MOST_TASKS) then
    dead_list.remove(ctx, (util.first(ctx.keys.dead_times)))
  end
end

return dead
