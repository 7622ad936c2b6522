-- What has left this shard for another store, until that store is known to have it.
--
-- The list `journal` has three elements for each entry: a head, which is JSON, and two parts of any bytes.
-- Every head has
--   kind     which `scripts/move_put.lua` lists
--   home     the name that decides its shard in the other store
--   number   as text. Each is higher than the last, so the other store knows a repeat.
--
-- The hash `move` has
--   id             the shard's own. The first shard's stands for the store.
--   number         of the last entry
--   to, to_name    the store that an unfinished move goes to
--   running_until  unless the move renews it
--   is_reversed    a move back has begun
--   from:ID        the last number that this shard has taken from that one
local util = require('call.util')

local call = redis.call

local journal = {}

function journal.add(ctx, head, first, second)
  -- It follows the clock, so that a failover which loses the last writes gives no number twice.
  ctx.number = math.max(ctx.now_us, (ctx.number or call('HGET', ctx.keys.move, 'number') or 0) + 1)
  head.number = util.int(ctx.number)
  call('RPUSH', ctx.keys.journal, cjson.encode(head), first or '', second or '')
  ctx.budget = ctx.budget - 1
end

function journal.save(ctx)
  if ctx.number then
    call('HSET', ctx.keys.move, 'number', util.int(ctx.number))
  end
end

-- Nil if it is empty.
function journal.last_number(ctx)
  local head = call('LINDEX', ctx.keys.journal, '-3')
  return head and cjson.decode(head).number or nil
end

return journal
