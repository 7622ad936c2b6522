-- Usage, quotas and rates, on their way out of one store and into another.
--
-- Usage leaves. A quota's count stays, since producers may still send here, so each store knows which
-- parts of its count were spent in other stores. `quota-parts` is JSON, and expires with the count:
--   starts_at   of the period
--   parts       by a store's id: {the amount, when that store said so}, both as text
-- A store takes only what it lacks of each part. So no repeat, and no move back, counts anything twice.
local keys = require('call.keys')
local util = require('call.util')
local charges = require('limits.charges')
local quotas = require('limits.quotas')
local journal = require('move.journal')

local call = redis.call

-- Of a sliding log, the newest that are copied.
local MOST_LOGGED = 5000

local figures = {}

-- Returns 1 if there may be more.
function figures.send_usage(ctx)
  while ctx.budget > 0 do
    local month, next_month = util.first(ctx.keys.usage_months)
    if not month then
      return 0
    end
    local tenant = call('ZPOPMIN', keys.usage(ctx, month))[1]
    if tenant then
      local key = keys.usage(ctx, month, tenant)
      local fields = call('HGETALL', key)
      call('UNLINK', key)
      local head = { kind = 'usage', home = tenant, month = month, next_month = util.int(next_month) }
      journal.add(ctx, head, cjson.encode(fields))
      ctx.budget = ctx.budget - 1 - #fields / 8
    else
      call('ZREM', ctx.keys.usage_months, month)
    end
  end
  return 1
end

function figures.add_usage(ctx, head, text)
  local fields, key = cjson.decode(text), keys.usage(ctx, head.month, head.home)
  for i = 1, #fields, 2 do
    call(string.sub(fields[i], -1) == 'c' and 'HINCRBYFLOAT' or 'HINCRBY', key, fields[i], fields[i + 1])
  end
  call('ZADD', keys.usage(ctx, head.month), '0', head.home)
  call('ZADD', ctx.keys.usage_months, head.next_month, head.month)
end

-- The quota's meter, and the parts that other stores have in its count.
local function open_quota(ctx, period, tenant)
  local meter = quotas.open(ctx, tenant, { 0, period })
  local stored = cjson.decode(call('GET', keys.quota_parts(ctx, period, tenant)) or '{}')
  local is_current = stored.starts_at == meter.starts_at
    and call('EXISTS', keys.quota(ctx, period, tenant)) == 1
  return meter, is_current and stored.parts or {}
end

function figures.send_quota(ctx, period, tenant)
  local meter, parts = open_quota(ctx, period, tenant)
  local own = -meter.left
  for _, part in pairs(parts) do
    own = own - part[1]
  end
  parts[ctx.store] = { string.format('%.17g', own), util.int(ctx.now_us) }
  local head = { kind = 'quota', home = tenant, period = period, starts_at = meter.starts_at }
  journal.add(ctx, head, cjson.encode(parts))
  ctx.budget = ctx.budget - 1
end

function figures.add_quota(ctx, head, text)
  local meter, parts = open_quota(ctx, head.period, head.home)
  local more = 0
  for store, part in pairs(head.starts_at == meter.starts_at and cjson.decode(text) or {}) do
    local known = parts[store] or { 0, 0 }
    if store ~= ctx.store and tonumber(part[2]) >= tonumber(known[2]) then
      parts[store], more = part, more + part[1] - known[1]
    end
  end
  if next(parts) then
    charges.change_quota(ctx, head.home, { quota = { 0, head.period } }, more, meter.starts_at)
    call('SET', keys.quota_parts(ctx, head.period, head.home),
      cjson.encode({ starts_at = meter.starts_at, parts = parts }),
      'PX', util.lifetime(ctx, meter.starts_at + meter.window - ctx.now))
  end
end

-- `name` is a rate's or a retry budget's key, without the shard's prefix.
function figures.send_meter(ctx, name, home)
  local key = ctx.keys.shared .. name
  local head = { kind = 'meter', home = home, name = name, lasts = util.int(call('PTTL', key)) }
  if tonumber(head.lasts) <= 0 then
    return
  elseif call('TYPE', key).ok == 'zset' then
    local log = call('ZRANGE', key, -MOST_LOGGED, -1, 'WITHSCORES')
    journal.add(ctx, head, '', cjson.encode(log))
    ctx.budget = ctx.budget - #log / 16
  else
    journal.add(ctx, head, call('GET', key))
  end
end

function figures.add_meter(ctx, head, state, log_text)
  local key = ctx.keys.shared .. head.name
  if state ~= '' then
    call('SET', key, state, 'NX', 'PX', head.lasts)
  elseif call('EXISTS', key) == 0 then
    local log = cjson.decode(log_text)
    for i = 1, #log, 2 do
      call('ZADD', key, log[i + 1], log[i])
    end
    call('PEXPIRE', key, head.lasts)
  end
end

return figures
