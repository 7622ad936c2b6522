-- Stores tasks that a worker has taken from Celery's broker, and has not acknowledged yet. They were accepted
-- when they were published, so they spend no rate or quota, and only the queue's bound holds them back.
--
-- Each leaves two receipts, which the worker removes once the broker has its acknowledgement. That of the
-- delivery stops a repeated call, and that of the message stops a redelivery.
--
-- Arguments
--   sent_at   the caller's clock
--   stores    '1', or '0' only to ask whether there is room
--   any number of: the two receipts; '1' if the message may have come before; the bytes to check against
--                  the bound, or '' to check nothing; the task's request; its overflow
-- Returns for each task 1 if it is stored, now or earlier, and else the refusal.
local tasks = require('records.task')
local tenants = require('records.tenant')
local bounds = require('limits.bounds')
local charges = require('limits.charges')
local refusals = require('limits.refusals')
local arriving = require('life.arriving')
local commit = require('life.commit')

local call = redis.call

-- Twice the longest visibility timeout of SQS.
local RECEIPT_MS = 24 * 3600 * 1000
local FIRST, WORDS = 3, 6

-- All are looked up before any is stored, since two messages of a batch may be alike.
local function find_stored(key, args)
  local stored = {}
  for at = FIRST, #args, WORDS do
    stored[at] = call('ZSCORE', key, args[at]) or args[at + 2] == '1' and call('ZSCORE', key, args[at + 1])
  end
  return stored
end

local function drop_old_receipts(ctx, key)
  local old = call('ZRANGEBYSCORE', key, '-inf', ctx.now - RECEIPT_MS, 'LIMIT', 0, 128)
  if old[1] then
    call('ZREM', key, unpack(old))
  end
end

return function(ctx, args)
  local key, skew, stores = ctx.keys.receipts, ctx.now - args[1], args[2] == '1'
  local stored, reply, refused = find_stored(key, args), {}, {}
  -- A full Redis refuses this first write, and with it the call.
  call('ZADD', key, ctx.now, '')
  call('ZREM', key, '')
  for at = FIRST, #args, WORDS do
    local answer = 1
    if not stored[at] then
      local task = tasks.from_request(ctx, args[at + 4], args[at + 5], skew)
      local t, bytes = tenants.owner_of(ctx, task), tonumber(args[at + 3])
      -- A tenant's later tasks must not pass one that is refused.
      refused[t] = bytes and (refused[t] or bounds.check_queue(ctx, t, 1, bytes))
      if refused[t] then
        answer = refusals.reply(ctx, refused[t])
      elseif stores then
        call('ZADD', key, ctx.now, args[at], ctx.now, args[at + 1])
        charges.pin(task, ctx.now, task.due)
        arriving.accept(ctx, t, task, false)
      end
    end
    reply[#reply + 1] = answer
  end
  drop_old_receipts(ctx, key)
  call('PEXPIRE', key, RECEIPT_MS)
  commit.save_all(ctx)
  return reply
end
