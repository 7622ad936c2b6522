-- One step of a move's own bookkeeping on a shard. `move/journal.lua` lists the fields.
-- Arguments, and what each returns:
--   'open', an id                     gives the shard that id if it has none. {its id, to, to_name,
--                                     is_reversed, 1 if a move from it is running}
--   'begin', a store's id, its name   1, or 0 if the shard is moving to another store
--   'reverse'
--   'stop', milliseconds              starts no task for that long from now, unless a fan-out has to
--                                     finish here. 1 if one has.
--   'free', a held key
--   'drop', a number                  empties the journal if that is its last entry
--   'end'                             frees held keys, and then forgets the move. 1 if it has more to do.
local util = require('call.util')
local commit = require('life.commit')
local fan_outs = require('move.fan_outs')
local held_keys = require('move.held_keys')
local journal = require('move.journal')

local call = redis.call

local steps = {}

function steps.open(ctx, id)
  call('HSETNX', ctx.keys.move, 'id', id)
  local state = call('HMGET', ctx.keys.move, 'id', 'to', 'to_name', 'is_reversed', 'running_until')
  local is_running = (state[5] or 0) - ctx.now > 0
  return { state[1], state[2] or '', state[3] or '', state[4] or '', is_running and 1 or 0 }
end

function steps.begin(ctx, to, name)
  if (call('HGET', ctx.keys.move, 'to') or to) ~= to then
    return 0
  end
  call('HSET', ctx.keys.move, 'to', to, 'to_name', name)
  return 1
end

function steps.reverse(ctx)
  call('HSET', ctx.keys.move, 'is_reversed', '1')
end

function steps.stop(ctx, lasts)
  local has_fan_out = fan_outs.are_unfinished(ctx)
  if lasts == '0' or has_fan_out then
    call('HDEL', ctx.keys.meta, '2:moving_until')
  else
    call('HSET', ctx.keys.meta, '2:moving_until', util.int(ctx.now + lasts))
  end
  call('HSET', ctx.keys.move, 'running_until', util.int(ctx.now + lasts))
  return has_fan_out and 1 or 0
end

function steps.free(ctx, id)
  if not journal.last_number(ctx) then
    held_keys.free(ctx, id)
    commit.save_all(ctx)
  end
end

function steps.drop(ctx, number)
  if journal.last_number(ctx) == number then
    call('UNLINK', ctx.keys.journal)
  end
end

steps['end'] = function(ctx)
  local has_more = held_keys.release(ctx)
  if not (has_more or journal.last_number(ctx)) then
    call('HDEL', ctx.keys.move, 'to', 'to_name', 'is_reversed', 'running_until', 'item_met_at')
    call('HDEL', ctx.keys.meta, '2:moving_until')
  end
  commit.save_all(ctx)
  return has_more and 1 or 0
end

return function(ctx, args)
  return steps[args[1]](ctx, args[2], args[3])
end
