-- The caller's policy, which it has stored under its digest. `rules.py` lists the fields.
-- What a digest names never changes, so a Functions library keeps what it has decoded.
local keys = require('call.keys')

local call, decode = redis.call, cjson.decode

-- The cache is emptied when it has this many entries, over all digests.
local MOST_CACHED, MOST_IN_WHOLE = 5000, 200

local rules = {}

local cache, cached = {}, 0

local function count_entry()
  cached = cached + 1
  if cached > MOST_CACHED then
    cache, cached = {}, 0
  end
end

-- Small rules are decoded whole when they are used again, and Redis is then not asked for any field.
local function read_whole(top)
  top.is_whole = call('HLEN', top.key) <= MOST_IN_WHOLE
  local stored = top.is_whole and call('HGETALL', top.key) or {}
  for i = 1, #stored, 2 do
    top.fields[stored[i]] = stored[i] ~= 'source' and decode(stored[i + 1])
    count_entry()
  end
end

-- The top-level rules, or nil if the caller has to store its rules again.
-- `is_store_empty` says that Redis has lost its data, so that it surely lacks them.
function rules.open(ctx, digest, is_store_empty)
  local key = keys.rules(ctx, digest)
  local top = cache[key]
  if top then
    -- Other processes read the stored rules too, so even those that are here whole are looked for.
    local since_check = ctx.now - top.checked_at
    if top.is_whole and since_check >= 0 and since_check < 1000 and not is_store_empty then
      return top
    elseif call('HEXISTS', key, 'top') == 0 then
      return nil
    elseif top.is_whole == nil then
      read_whole(top)
    end
    top.checked_at = ctx.now
    return top
  end
  local stored = call('HGET', key, 'top')
  if not stored then
    return nil
  end
  top = decode(stored)
  top.key, top.digest, top.fields, top.checked_at = key, digest, {}, ctx.now
  count_entry()
  cache[key] = top
  return top
end

-- One field, such as 'q:celery', if there is one. The caller must not change it.
function rules.field(ctx, name)
  local top = ctx.rules
  local found = top.fields[name]
  if found == nil and not top.is_whole then
    local stored = call('HGET', top.key, name)
    found = stored and decode(stored)
    top.fields[name] = found
    count_entry()
  end
  return found
end

function rules.of_queue(ctx, name)
  return ctx.rules.has_queues and rules.field(ctx, 'q:' .. name) or ctx.rules.queue
end

function rules.override_of(ctx, tenant)
  local stored = ctx.has_overrides and call('HGET', ctx.keys.overrides, tenant)
  return stored and decode(stored)
end

local function plan_for(ctx, own, override)
  if override and override.plan then
    local plan = rules.field(ctx, 'p:' .. override.plan)
    if plan then
      return plan
    end
    -- The plan has been renamed or removed, so its last settings hold.
    local last = call('HGET', ctx.keys.meta, 'plan:' .. override.plan)
    if last then
      return decode(last)
    end
  end
  local name = own and own.plan or ctx.rules.defaults.plan
  return name and rules.field(ctx, 'p:' .. name)
end

-- A new table, in which each layer's keys replace those of the layers before it.
function rules.merge(...)
  local settings = {}
  for i = 1, select('#', ...) do
    for key, value in pairs(select(i, ...) or {}) do
      settings[key] = value
    end
  end
  return settings
end

-- Defaults, then the plan, then the tenant's own keys, then its override. False is "unlimited".
function rules.of_tenant(ctx, tenant)
  local top = ctx.rules
  local own = (top.has_tenants or tenant == 'default') and rules.field(ctx, 't:' .. tenant)
  local override = ctx.has_overrides and rules.override_of(ctx, tenant)
  if not (own or override) then
    top.usual = top.usual or rules.merge(top.defaults, plan_for(ctx))
    return top.usual
  end
  return rules.merge(top.defaults, plan_for(ctx, own, override), own, override)
end

return rules
