-- The meter of a calendar quota.
local calendar = require('call.calendar')
local keys = require('call.keys')
local meter = require('limits.meter')

local floor = math.floor

local quotas = {}

function quotas.open(ctx, tenant, quota)
  local now = ctx.now
  local limit, unit = quota[1], quota[2] == 'hour' and calendar.HOUR_MS or calendar.DAY_MS
  local starts, ends = floor(now / unit), floor(now / unit) + 1
  if quota[2] == 'month' then
    starts, ends = calendar.month_around(starts)
  end
  local key = keys.quota(ctx, quota[2], tenant)
  local window, spent = meter.read(ctx, key)
  spent = window == starts and spent or 0
  return {
    capacity = limit, left = limit - spent, window = (ends - starts) * unit, starts_at = starts * unit,
    wait = function(cost)
      return spent + cost - limit > meter.EPSILON and ends * unit - ctx.now_us / 1000 or 0
    end,
    spend = function(cost)
      meter.write(ctx, key, ends * unit - now, starts, math.max(0, spent + cost), 0, true)
    end,
  }
end

return quotas
