-- Stores entries of another shard's journal, each once however often it is given.
-- Arguments: this store's id; the other shard's; this store's clock less the other's; the entries, in order.
-- Returns 1, or 0 if it has stored none and is to be called again.
local commit = require('life.commit')
local arrival = require('move.arrival')
local dead = require('move.dead')
local figures = require('move.figures')

local call = redis.call

local ADDERS = {
  task = arrival.task, dead = dead.add,
  usage = figures.add_usage, quota = figures.add_quota, meter = figures.add_meter,
}

return function(ctx, args)
  local mark, skew, new = 'from:' .. args[2], tonumber(args[3]), {}
  local last = call('HGET', ctx.keys.move, mark) or '0'
  -- On a full Redis this first write fails, and nothing has happened.
  call('HSET', ctx.keys.move, mark, last)
  for at = 4, #args, 3 do
    local head = cjson.decode(args[at])
    if tonumber(head.number) > tonumber(last) then
      if head.kind == 'task' and arrival.is_behind(ctx, args[at + 1]) then
        commit.save_all(ctx)
        return 0
      end
      head.place, new[#new + 1], last = at, head, head.number
    end
  end
  ctx.store = args[1]
  for _, head in ipairs(new) do
    ADDERS[head.kind](ctx, head, args[head.place + 1], args[head.place + 2], skew)
  end
  call('HSET', ctx.keys.move, mark, last)
  commit.save_all(ctx)
  return 1
end
