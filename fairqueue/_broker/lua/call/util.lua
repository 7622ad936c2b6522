-- Small helpers for names, sorted sets, times and expiries.
local call, format = redis.call, string.format

local util = {}

-- Redis would format a Lua number itself, but several times as slowly.
function util.int(number)
  return format('%d', number)
end

-- An owner is a tenant, or 'tenant/member'. Returns the tenant, and the member or nil.
function util.split_owner(owner)
  local slash = string.find(owner, '/', 1, true)
  if slash then
    return string.sub(owner, 1, slash - 1), string.sub(owner, slash + 1)
  end
  return owner, nil
end

-- Of a task, a lease or a demand.
function util.owner_of(named)
  return named.member and named.tenant .. '/' .. named.member or named.tenant
end

-- The member with the least score, and that score.
function util.first(key)
  local head = call('ZRANGE', key, '0', '0', 'WITHSCORES')
  return head[1], tonumber(head[2])
end

-- The least score, or 0 if the set is empty.
function util.first_score(key)
  return tonumber(call('ZRANGE', key, '0', '0', 'WITHSCORES')[2]) or 0
end

function util.members_up_to(key, score, most)
  return call('ZRANGEBYSCORE', key, '-inf', format('%d', score), 'LIMIT', '0', format('%d', most))
end

-- Where a scan goes on, or '' at its end. The page is read again if the budget ran out on it.
function util.cursor_after(ctx, page, cursor)
  if ctx.budget <= 0 then
    return cursor
  end
  return page[1] == '0' and '' or page[1]
end

-- Lowers some of the scores that are above `latest`. Returns true if there may be more.
function util.pull_back(key, latest)
  local members = call('ZRANGEBYSCORE', key, format('(%d', latest), '+inf', 'LIMIT', '0', '50')
  for _, member in ipairs(members) do
    call('ZADD', key, format('%d', latest), member)
  end
  return #members == 50
end

-- Redis keeps a set of up to 128 short members as a flat list, which every change then walks. One that
-- has had a long member is a skip list until it is empty, and is several times as quick to change.
function util.make_quick_to_change(key)
  local long = string.rep('*', 65)
  call('ZADD', key, '0', long)
  call('ZREM', key, long)
end

-- Writes what has changed among records that are fields of one hash, and have their `state` and what is
-- `stored`. `pack` gives a state as text, or false if it needs no record.
function util.save_fields(key, by_field, pack)
  local writes, deletes = {}, {}
  for field, record in pairs(by_field) do
    local packed = pack(record.state)
    if packed and packed ~= record.stored then
      writes[#writes + 1], writes[#writes + 2] = field, packed
    elseif record.stored and not packed then
      deletes[#deletes + 1] = field
    end
  end
  if writes[1] then
    call('HSET', key, unpack(writes))
  end
  if deletes[1] then
    call('HDEL', key, unpack(deletes))
  end
end

-- Of two times, where nil and 0 are none. Gives 0 if both are.
function util.earlier(a, b)
  if not a or a == 0 then
    return b or 0
  elseif not b or b == 0 or a < b then
    return a
  end
  return b
end

-- The argument of PX or PEXPIRE for a key that is needed this long.
function util.lifetime(ctx, ms)
  -- An injected clock may stand still while the real one runs.
  return format('%d', math.ceil(ms) + (ctx.is_clock_injected and 3600000 or 1000))
end

-- Whether a record was written at a time that has not come yet, so the clock has been set back.
function util.is_from_the_future(ctx, written_at)
  return written_at ~= nil and written_at > ctx.now + 1000
end

return util
