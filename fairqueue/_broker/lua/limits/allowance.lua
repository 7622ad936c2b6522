-- A tenant's rate and quota together: work must pass both, and spends from both or neither.
local keys = require('call.keys')
local buckets = require('limits.buckets')
local quotas = require('limits.quotas')
local windows = require('limits.windows')

local allowance = {}

-- The meter of a rate, which is {count, period}.
function allowance.open_rate(ctx, owner, algorithm, rate, burst)
  local open = buckets[algorithm] or windows[algorithm]
  return open(ctx, keys.rate(ctx, algorithm, owner), rate[1], rate[2], burst or rate[1])
end

-- The tenant's meters. Each also has the `reason`, `limit` and `window` of a refusal.
function allowance.open(ctx, tenant, settings, skips_quota)
  local meters = { nil } -- With room for one.
  if settings.rate then
    local meter = allowance.open_rate(ctx, 't:' .. tenant, settings.algorithm, settings.rate, settings.burst)
    meter.reason, meter.limit, meter.window = 'rate', settings.rate[1], settings.rate[2]
    meters[1] = meter
  end
  if settings.quota and not skips_quota then
    local meter = quotas.open(ctx, tenant, settings.quota)
    meter.reason, meter.limit = 'quota', meter.capacity
    meters[#meters + 1] = meter
  end
  return meters
end

-- The longest wait and the meter that asks for it. A cost above a meter's capacity needs it full.
function allowance.wait(meters, cost)
  local longest, cause = 0, nil
  for _, meter in ipairs(meters) do
    local wait = meter.wait(math.min(cost, meter.capacity))
    if wait > longest then
      longest, cause = wait, meter
    end
  end
  return longest, cause
end

-- Whether every meter has this much left now.
function allowance.covers(meters, cost)
  for i = 1, #meters do
    if meters[i].left < cost or cost == 0 and meters[i].wait(0) > 0 then
      return false
    end
  end
  return true
end

function allowance.spend(meters, cost)
  for i = 1, #meters do
    meters[i].spend(cost, 0)
  end
end

-- Whether the tenant's tasks are charged when they start, and wait for that, rather than be refused.
function allowance.is_deferred(ctx, settings)
  if settings.on_limit ~= 'defer' or ctx.rules.dry_run then
    return false
  end
  return (settings.rate or settings.quota) and true or false
end

return allowance
