-- The caller's policy, which it stored under its digest, and the overrides on top of it.
-- Fails with FQ_RULES, before any write, if the caller has to store its rules again.
--@include base

local RULES = P .. 'rules:' .. ARGV[2]
local rules = call('HGET', RULES, 'top')
if not rules then
  return redis.error_reply('FQ_RULES missing')
end
rules = decode(rules)

local known_rules = {}
local function rule(field)
  local found = known_rules[field]
  if found == nil then
    found = call('HGET', RULES, field)
    found = found and decode(found)
    known_rules[field] = found
  end
  return found
end

local function override_of(tenant)
  local stored = meta[2] and call('HGET', P .. 'overrides', tenant)
  return stored and decode(stored)
end

local function lay_over(settings, layer)
  if layer then
    for key, value in pairs(layer) do
      settings[key] = value
    end
  end
  return settings
end

-- Defaults, then the plan, then the tenant's own keys, then its override. False is "unlimited".
local known_settings = {}
local function settings_of(tenant)
  local settings = known_settings[tenant]
  if not settings then
    local own = (rules.has_tenants or tenant == 'default') and rule('t:' .. tenant)
    local override = override_of(tenant)
    local plan
    if override and override.plan then
      plan = rule('p:' .. override.plan)
      if not plan then
        -- The plan has been renamed or removed, so its last settings hold.
        plan = call('HGET', META, 'plan:' .. override.plan)
        plan = plan and decode(plan)
      end
    end
    local plan_name = own and own.plan or rules.defaults.plan
    if not plan and plan_name then
      plan = rule('p:' .. plan_name)
    end
    settings = rules.defaults
    if own or override or plan then
      settings = lay_over(lay_over({}, settings), plan)
      lay_over(lay_over(settings, own), override)
    end
    known_settings[tenant] = settings
  end
  return settings
end
