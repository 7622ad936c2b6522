-- On a Cluster, what a shard has to tell another. No script can reach two, so workers carry it (`mail.py`).
--
-- A letter is text whose first word is its kind. It is in the sorted set `mail`, by the microsecond from
-- which it may be lent, until a carrier says that it has arrived. So it may arrive twice, late or out of
-- order, and must be harmless then. Posting the same text again makes one letter, which is carried again.
local util = require('call.util')
local wake = require('records.wake')

local call, int = redis.call, util.int
local LENT_US, MOST_LETTERS, LONGEST_DELAY_US = 2000000, 32, 10000000

local mail = {}

-- `queue` is optional: one whose idle workers should come for it at once. `delay` is up to a minute.
function mail.post(ctx, text, queue, delay)
  call('ZADD', ctx.keys.mail, int(ctx.now_us + (delay or 0) * 1000), text)
  if queue and not ctx.lends_mail then -- Or this call's own worker takes it.
    wake.queue(ctx, queue)
  end
end

function mail.has(ctx, text)
  return call('ZSCORE', ctx.keys.mail, text) ~= false
end

function mail.withdraw(ctx, text)
  call('ZREM', ctx.keys.mail, text)
end

-- Returns {the stamp that the carrier signs off with, then some letters}, or {}.
function mail.lend(ctx)
  local letters = util.members_up_to(ctx.keys.mail, ctx.now_us, MOST_LETTERS)
  if letters[1] then
    local stamp = int(ctx.now_us + LENT_US)
    for _, text in ipairs(letters) do
      call('ZADD', ctx.keys.mail, stamp, text)
    end
    table.insert(letters, 1, stamp)
  end
  return letters
end

-- A letter that has been posted again since it was lent stays.
function mail.sign_off(ctx, stamp, text)
  if tonumber(call('ZSCORE', ctx.keys.mail, text) or '') == tonumber(stamp) then
    mail.withdraw(ctx, text)
  end
end

-- The clock may have been set back.
function mail.hasten(ctx)
  util.pull_back(ctx.keys.mail, ctx.now_us + LONGEST_DELAY_US)
end

return mail
