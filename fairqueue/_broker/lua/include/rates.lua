-- The five rate algorithms and calendar quotas, behind one shape. Opening a meter writes nothing.
--   meter.capacity     the most cost that can pass at once
--   meter.left         the cost that could pass now
--   meter.wait(cost)   milliseconds until `cost` (at most the capacity) can pass
--   meter.spend(cost, after)  charges it, into debt if need be, as of `after` milliseconds from now
-- A negative cost is a refund. State lives only as long as it differs from a fresh meter's.
--@include base

local EPSILON = 1e-9
local exact_now = now_us / 1000

local function read_numbers(key)
  local numbers = {}
  for word in string.gmatch(call('GET', key) or '', '%S+') do
    numbers[#numbers + 1] = tonumber(word)
  end
  return numbers[1], numbers[2], numbers[3]
end

local function write_numbers(key, lasts, a, b, c)
  call('SET', key, format('%.17g %.17g %.17g', a, b or 0, c or 0))
  expire_in(key, min(max(lasts, 0), 1e13))
end

local function bucket_of(tokens, per_ms, burst, save)
  return {
    capacity = burst, left = tokens,
    wait = function(cost)
      return cost - tokens > EPSILON and (cost - tokens) / per_ms or 0
    end,
    spend = function(cost)
      tokens = min(burst, tokens - cost)
      save(tokens, (burst - tokens) / per_ms)
    end,
  }
end

local meters = {}

function meters.token_bucket(key, limit, period, burst)
  local tokens, at_us = read_numbers(key)
  tokens = tokens and min(burst, tokens + max(0, now_us - at_us) / 1000 * limit / period) or burst
  return bucket_of(tokens, limit / period, burst, function(left, full_in)
    write_numbers(key, full_in, left, now_us)
  end)
end

-- Keeps only the time at which the bucket is full again: whole microseconds, and their fraction.
function meters.gcra(key, limit, period, burst)
  local full_us, fraction = read_numbers(key)
  local owed = full_us and max(0, full_us - now_us + fraction) / 1000 * limit / period or 0
  return bucket_of(burst - owed, limit / period, burst, function(_, full_in)
    write_numbers(key, full_in, now_us + floor(full_in * 1000), full_in * 1000 % 1)
  end)
end

-- A reservation spends in the future, so these three decide as of the last such time, `at`.
-- Cost above the limit carries into the following windows.
function meters.fixed_window(key, limit, period)
  local last, spent = read_numbers(key)
  local function used_at(time)
    return last and max(0, spent - limit * (floor(time / period) - floor(last / period))) or 0
  end
  local at = max(exact_now, last or 0)
  return {
    capacity = limit, left = at > exact_now and 0 or limit - used_at(at),
    wait = function(cost)
      local windows = ceil((used_at(at) + cost - limit) / limit - EPSILON)
      return (windows > 0 and (floor(at / period) + windows) * period or at) - exact_now
    end,
    spend = function(cost, after)
      at = max(at, exact_now + after)
      last, spent = at, max(0, used_at(at) + cost)
      write_numbers(key, at - exact_now + period * (1 + spent / limit), last, spent)
    end,
  }
end

function meters.sliding_counter(key, limit, period)
  local last, before, spent = read_numbers(key)
  local function counts_at(time)
    local passed = last and floor(time / period) - floor(last / period)
    if passed == 0 then
      return before, spent
    elseif not passed then
      return 0, 0
    end
    local carried = max(0, spent - limit * (passed - 1))
    return min(limit, carried), max(0, carried - limit)
  end
  local at = max(exact_now, last or 0)
  local previous, current = counts_at(at)
  local left = limit - previous * (1 - at % period / period) - current
  return {
    capacity = limit, left = at > exact_now and 0 or left,
    wait = function(cost)
      if cost - left <= EPSILON then
        return at - exact_now
      end
      local start = (floor(at / period) + max(0, ceil((current + cost) / limit - 1 - EPSILON))) * period
      local old, new = counts_at(max(at, start))
      local part = old > 0 and max(0, 1 - (limit - new - cost) / old) or 0
      return max(at, start + part * period) - exact_now
    end,
    spend = function(cost, after)
      at = max(at, exact_now + after)
      before, spent = counts_at(at)
      last, spent = at, max(0, spent + cost)
      write_numbers(key, at - exact_now + period * (2 + spent / limit), last, before, spent)
    end,
  }
end

-- An entry is the running total before and after a request, scored by its time, so the cost in
-- the window is one subtraction and the wait is a binary search.
function meters.sliding_log(key, limit, period)
  local function entry(rank)
    local found = call('ZRANGE', key, rank, rank, 'WITHSCORES')
    local before, after = match(found[1] or '0 0', '(%S+) (%S+)')
    return tonumber(before), tonumber(after), tonumber(found[2]), found[1]
  end
  local newest_before, total, newest, newest_member = entry(-1)
  local at = max(exact_now, newest or 0)
  local size = call('ZCARD', key)
  local stale = call('ZCOUNT', key, '-inf', format('%.17g', at - period))
  local used = stale < size and total - entry(stale) or 0
  return {
    capacity = limit, left = at > exact_now and 0 or limit - used,
    wait = function(cost)
      if used + cost - limit <= EPSILON then
        return at - exact_now
      end
      local low, high = stale, size - 1
      while low < high do
        local middle = floor((low + high) / 2)
        local _, after = entry(middle)
        if total - after + cost - limit <= EPSILON then high = middle else low = middle + 1 end
      end
      local _, _, time = entry(low)
      return time + period - exact_now
    end,
    spend = function(cost, after)
      local before, time = total, max(at, exact_now + after)
      if cost < 0 and newest then
        call('ZREM', key, newest_member)
        before, time = newest_before, newest
      end
      if total + cost > before then
        -- A cost above the limit is dated forward, which leaves the window in debt.
        time = time + max(0, cost / limit - 1) * period
        call('ZADD', key, format('%.17g', time), format('%028.6f %.6f', before, total + cost))
        expire_in(key, time - exact_now + period)
      end
      if stale > 0 then
        call('ZREMRANGEBYRANK', key, 0, min(stale, 200) - 1)
      end
    end,
  }
end

local function open_rate(name, algorithm, rate, burst)
  return meters[algorithm](P .. 'rate:' .. algorithm .. ':' .. name, rate[1], rate[2], burst or rate[1])
end

-- The start and end of the calendar month (UTC), in days since 1970. Years here start in March,
-- which puts the leap day last.
local function month_around(day)
  local era_day = (day + 719468) % 146097
  local year = floor((era_day - floor(era_day / 1460) + floor(era_day / 36524) - floor(era_day / 146096)) / 365)
  local year_day = era_day - (365 * year + floor(year / 4) - floor(year / 100))
  local month = floor((5 * year_day + 2) / 153)
  local starts = floor((153 * month + 2) / 5)
  local leap = (year + 1) % 4 == 0 and ((year + 1) % 100 ~= 0 or (year + 1) % 400 == 0)
  local ends = month < 11 and floor((153 * (month + 1) + 2) / 5) or leap and 366 or 365
  return day - year_day + starts, day - year_day + ends
end

local function open_quota(tenant, quota)
  local limit, unit = quota[1], quota[2] == 'hour' and 3600000 or 86400000
  local starts, ends = floor(now / unit), floor(now / unit) + 1
  if quota[2] == 'month' then
    starts, ends = month_around(starts)
  end
  local key = P .. 'quota:' .. quota[2] .. ':' .. tenant
  local window, spent = read_numbers(key)
  spent = window == starts and spent or 0
  return {
    capacity = limit, left = limit - spent, window = (ends - starts) * unit,
    wait = function(cost)
      return spent + cost - limit > EPSILON and ends * unit - exact_now or 0
    end,
    spend = function(cost)
      write_numbers(key, ends * unit - now, starts, spent + cost)
    end,
  }
end
