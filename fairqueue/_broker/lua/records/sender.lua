-- A sender numbers its publishes, so that one which is repeated after a lost reply does nothing.
local packing = require('call.packing')

local call = redis.call

-- The number of its last accepted publish, and when that was. The id of the task that it was merged into
-- follows, if it was.
local FORMAT, SIZE = '<dd', 16
local KEPT_MS = 300000

local senders = {}

-- For a repeat, returns true and that id or ''.
function senders.is_repeat(ctx, name, number)
  local stored = call('HGET', ctx.keys.senders, name)
  if stored and packing.unpack(FORMAT, stored) >= number then
    return true, string.sub(stored, SIZE + 1)
  end
end

function senders.note(ctx, name, number, merged_into)
  local record = packing.pack(FORMAT, number, ctx.now)
  call('HSET', ctx.keys.senders, name, merged_into and record .. merged_into or record)
end

-- Looks at one page of senders. Returns true if most of them had gone, so the next page may have too.
function senders.forget_old(ctx)
  local cursor = call('HGET', ctx.keys.meta, '2:senders_cursor') or '0'
  local page, forgotten = call('HSCAN', ctx.keys.senders, cursor, 'COUNT', '40'), 0
  for i = 1, #page[2], 2 do
    local _, sent_at = packing.unpack(FORMAT, page[2][i + 1])
    if ctx.now - sent_at > KEPT_MS then
      forgotten = forgotten + call('HDEL', ctx.keys.senders, page[2][i])
    end
  end
  if page[1] ~= cursor then
    call('HSET', ctx.keys.meta, '2:senders_cursor', page[1])
  end
  return forgotten > #page[2] / 4
end

return senders
