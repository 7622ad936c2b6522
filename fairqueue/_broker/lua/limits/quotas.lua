-- The meter of a calendar quota.
local keys = require('call.keys')
local meter = require('limits.meter')

local floor = math.floor

local quotas = {}

-- The start and end of the calendar month (UTC), in days since 1970. Years here start in March,
-- which puts the leap day last.
local function month_around(day)
  local era_day = (day + 719468) % 146097
  local leap_days = floor(era_day / 1460) - floor(era_day / 36524) + floor(era_day / 146096)
  local year = floor((era_day - leap_days) / 365)
  local year_day = era_day - (365 * year + floor(year / 4) - floor(year / 100))
  local month = floor((5 * year_day + 2) / 153)
  local starts = floor((153 * month + 2) / 5)
  local leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or (year + 1) % 400 == 0)
  local ends = month < 11 and floor((153 * (month + 1) + 2) / 5) or leap and 366 or 365
  return day - year_day + starts, day - year_day + ends
end

function quotas.open(ctx, tenant, quota)
  local now = ctx.now
  local limit, unit = quota[1], quota[2] == 'hour' and 3600000 or 86400000
  local starts, ends = floor(now / unit), floor(now / unit) + 1
  if quota[2] == 'month' then
    starts, ends = month_around(starts)
  end
  local key = keys.quota(ctx, quota[2], tenant)
  local window, spent = meter.read(ctx, key)
  spent = window == starts and spent or 0
  return {
    capacity = limit, left = limit - spent, window = (ends - starts) * unit,
    wait = function(cost)
      return spent + cost - limit > meter.EPSILON and ends * unit - ctx.now_us / 1000 or 0
    end,
    spend = function(cost)
      meter.write(ctx, key, ends * unit - now, starts, math.max(0, spent + cost), 0, true)
    end,
  }
end

return quotas
