-- A tenant's rate and quota together: work must pass both, and spends from both or neither.
--@include rules
--@include quotas
--@include rates

local function open_allowance(tenant)
  local settings, allowance = settings_of(tenant), {}
  if settings.rate then
    local meter = open_rate('t:' .. tenant, settings.algorithm, settings.rate, settings.burst)
    meter.reason, meter.limit, meter.window = 'rate', settings.rate[1], settings.rate[2]
    allowance[1] = meter
  end
  if settings.quota then
    local meter = open_quota(tenant, settings.quota)
    meter.reason, meter.limit = 'quota', meter.capacity
    allowance[#allowance + 1] = meter
  end
  return allowance
end

-- The longest wait and the meter that asks for it. A cost above a meter's capacity needs it full.
local function allowance_wait(allowance, cost)
  local longest, cause = 0, nil
  for _, meter in ipairs(allowance) do
    local wait = meter.wait(min(cost, meter.capacity))
    if wait > longest then
      longest, cause = wait, meter
    end
  end
  return longest, cause
end

local function spend_allowance(allowance, cost)
  for _, meter in ipairs(allowance) do
    meter.spend(cost, 0)
  end
end
