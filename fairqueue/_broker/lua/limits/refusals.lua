-- Why work is turned away. A refusal may also name the `member` that holds too much, or say what its
-- shard `lacks` (`limits/bounds.lua`). That one is tentative, so the producer counts it if it stands.
local refusals = {}

function refusals.for_now(t, reason, wait, limit, remaining, window)
  return { t = t, reason = reason, wait = wait, limit = limit, remaining = remaining, window = window }
end

-- Work that can never pass has no wait, and what it asked for in place of what remains.
function refusals.too_large(t, reason, bound_name, bound, asked)
  return { t = t, reason = reason, limit = bound, remaining = asked, bound = bound_name }
end

-- The reply that `refusals.py` parses.
function refusals.reply(ctx, refused)
  local function text(number)
    return number and tostring(number) or ''
  end
  local lacks = refused.lacks
  return {
    refused.reason, refused.t.q.name, refused.t.id, text(refused.wait), text(refused.limit),
    text(refused.remaining), text(refused.window),
    text(refused.wait and math.ceil(ctx.now_us / 1000 + refused.wait)), refused.bound or '',
    refused.member or '', lacks and lacks.amount or nil, lacks and (lacks.is_small and 1 or 0) or nil,
  }
end

return refusals
