-- Months in UTC. A day is its number since 1970.
local floor = math.floor

local calendar = { HOUR_MS = 3600000, DAY_MS = 86400000 }

-- The first day of the day's month, and that of the next. Years here start in March, which puts the leap
-- day last.
function calendar.month_around(day)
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

return calendar
