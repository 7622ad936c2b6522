-- What every script starts with: its arguments, the clock and the layout check.
--   KEYS[1]  the meta key; every other key shares its prefix, and so its hash tag
--   ARGV[1]  the time in microseconds, or '' for the clock of Redis
--   ARGV[2]  the digest of the caller's rules
-- Times are whole milliseconds unless a name says otherwise: 13 digits, which cjson and `..` keep.
-- Every name (queue, tenant, resource, task) arrives escaped, so it holds no separator.

local call, encode, decode = redis.call, cjson.encode, cjson.decode
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local format, match, sub = string.format, string.match, string.sub

local LAYOUT = 1
local META = KEYS[1]
local P = sub(META, 1, -5)

local now_us = tonumber(ARGV[1])
local clock_is_injected = now_us ~= nil
if not clock_is_injected then
  local time = call('TIME')
  now_us = time[1] * 1000000 + time[2]
end
local now = floor(now_us / 1000)

local meta = call('HMGET', META, 'layout', 'overrides', 'revokes', 'trace')
if meta[1] and tonumber(meta[1]) > LAYOUT then
  return redis.error_reply('FQ_LAYOUT ' .. meta[1])
end

local taken = 2
local function take()
  taken = taken + 1
  return ARGV[taken]
end

local function take_number()
  return tonumber(take() or '')
end

local function int(number)
  return format('%d', number)
end

-- Loops over tasks spend from this, a unit a task, more for a large one and three a tenant, and
-- stop at zero.
local budget = 200

-- A full Redis refuses a script whose first write may grow memory, and none after that. Scripts
-- that drain work, or carry started work on, therefore begin with a write that cannot.
local function write_even_if_full()
  call('DEL', P .. 'nothing')
end

-- The member with the least score, and that score.
local function first(key)
  local head = call('ZRANGE', key, '0', '0', 'WITHSCORES')
  return head[1], tonumber(head[2])
end

local function last_score(key)
  return tonumber(call('ZRANGE', key, -1, -1, 'WITHSCORES')[2])
end

local function due_members(key, by, most)
  return call('ZRANGEBYSCORE', key, '-inf', int(by), 'LIMIT', 0, most)
end

local function earlier(a, b)
  if a and b then
    return min(a, b)
  end
  return a or b
end

local function expire_in(key, ms)
  -- An injected clock may stand still while the real one runs.
  call('PEXPIRE', key, int(ceil(ms) + (clock_is_injected and 3600000 or 1000)))
end
