-- Admits a few tasks whole or not at all, charges for them, and stores them.
-- Arguments
--   sender, number   a sender's publishes are numbered, so a repeat does nothing
--   mode             'task' or 'whole' for new work, 'started' for work that is never refused
--   counts           '1' if a refusal is to be counted
--   sent_at          the producer's clock
--   then_of          '' or the fan-out whose `then` this is, which is sent only once
--   any number of: a task's request, its overflow
-- Returns nothing if they are accepted, the id of the task that a lone one was merged into, or the refusal.
local keys = require('call.keys')
local senders = require('records.sender')
local appending = require('life.appending')

local call = redis.call

return function(ctx, args)
  local sender, number, then_of = args[1], tonumber(args[2]), args[6]
  local callback = then_of ~= '' and keys.run(ctx, then_of, 'then')
  local is_repeat, merged_into = senders.is_repeat(ctx, sender, number)
  if is_repeat or callback and call('EXISTS', callback) == 0 then
    return merged_into ~= '' and merged_into or nil
  end
  local skew = ctx.now - args[5]
  if #args == 8 and not callback and appending.try(ctx, sender, number, skew, args[7], args[8]) then
    return nil
  end
  -- Required only here, since through EVALSHA each call builds every module that it requires.
  return require('life.publishing').publish(ctx, args, callback, skew)
end
