-- The dead list, on its way out of one store and into another. `life/dead_list.lua` has its form.
local util = require('call.util')
local dead_list = require('life.dead_list')
local journal = require('move.journal')

local call = redis.call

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
  dead_list.add(ctx, head.id, stored)
end

return dead
