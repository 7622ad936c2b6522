-- The caller's policy, which it has stored under its digest. `rules.py` lists the fields.
-- What a digest names never changes, so a Functions library keeps what it has decoded.
local keys = require('call.keys')

local call, decode = redis.call, cjson.decode

-- The cache is emptied when it has this many entries, over all digests.
local MOST_CACHED = 5000

local rules = {}

local cache, cached = {}, 0

local function count_entry()
  cached = cached + 1
  if cached > MOST_CACHED then
    cache, cached = {}, 0
  end
end

-- The top-level rules, or nil if the caller has to store its rules again.
function rules.open(ctx, digest)
  local key = keys.rules(ctx, digest)
  local top = cache[key]
  if top then
    return call('HEXISTS', key, 'top') == 1 and top or nil
  end
  local stored = call('HGET', key, 'top')
  if not stored then
    return nil
  end
  top = decode(stored)
  top.key, top.fields = key, {}
  count_entry()
  cache[key] = top
  return top
end

-- One field, such as 'q:celery', or false. The caller must not change it.
function rules.field(ctx, name)
  local top = ctx.rules
  local found = top.fields[name]
  if found == nil then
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

-- Defaults, then the plan, then the tenant's own keys, then its override. False is "unlimited".
function rules.of_tenant(ctx, tenant)
  local top = ctx.rules
  local own = (top.has_tenants or tenant == 'default') and rules.field(ctx, 't:' .. tenant)
  local override = rules.override_of(ctx, tenant)
  local plan = plan_for(ctx, own, override)
  if not (own or override or plan) then
    return top.defaults
  end
  local settings = {}
  for _, layer in ipairs({ top.defaults, plan or {}, own or {}, override or {} }) do
    for key, value in pairs(layer) do
      settings[key] = value
    end
  end
  return settings
end

return rules
