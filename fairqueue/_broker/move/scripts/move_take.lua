-- Takes one batch out of this shard and into its journal, unless that holds a batch already.
-- Arguments: this store's id; the other store's; what to take, and its own arguments:
--   queued      a queue, and some of its tenants
--   scheduled   a queue, and how many to skip
--   reports     a queue
--   meters      any number of: a key without the shard's prefix, its home
--   usage, dead, nothing
-- Returns {how far it got, as each of those says, or '' if it took nothing new; the journal;
--          keys that have moved, and that a fan-out's item waits for}.
-- Fails with FQ_MOVE, before any write, if the shard is not moving to that store.
local commit = require('life.commit')
local dead = require('move.dead')
local departure = require('move.departure')
local emptying = require('move.emptying')
local figures = require('move.figures')
local journal = require('move.journal')

local call = redis.call

-- Returns how many of the keys it came to.
local function send_meters(ctx, ...)
  local words, done = { ... }, 0
  while words[2 * done + 1] and ctx.budget > 0 do
    local name, home = words[2 * done + 1], words[2 * done + 2]
    local period = string.match(name, '^quota:(%a+):')
    if period then
      figures.send_quota(ctx, period, home)
    else
      figures.send_meter(ctx, name, home)
    end
    done = done + 1
  end
  return done
end

local TAKERS = {
  queued = emptying.queued, scheduled = emptying.scheduled, reports = departure.reports,
  meters = send_meters, usage = figures.send_usage, dead = dead.send,
}

return function(ctx, args)
  if call('HGET', ctx.keys.move, 'to') ~= args[2] then
    return redis.error_reply('FQ_MOVE ended')
  end
  local take, progress = TAKERS[args[3]], ''
  ctx.store, ctx.has_sent, ctx.wanted_keys = args[1], {}, {}
  if take and not journal.last_number(ctx) then
    progress = take(ctx, unpack(args, 4))
    journal.save(ctx)
    commit.save_all(ctx)
  end
  local wanted = {}
  for id in pairs(ctx.wanted_keys) do
    wanted[#wanted + 1] = id
  end
  return { progress, call('LRANGE', ctx.keys.journal, 0, -1), wanted }
end
