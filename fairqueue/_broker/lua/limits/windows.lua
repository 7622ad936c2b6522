-- The fixed window, the sliding counter and the sliding log.
-- A reservation spends in the future, so these three decide as of the last such time, `at`.
-- Cost above the limit carries into the following windows.
local util = require('call.util')
local meter = require('limits.meter')

local call, format, match = redis.call, string.format, string.match
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local EPSILON = meter.EPSILON

local windows = {}

function windows.fixed_window(ctx, key, limit, period)
  local exact_now = ctx.now_us / 1000
  local last, spent = meter.read(ctx, key)
  local function used_at(time)
    return last and max(0, spent - limit * (floor(time / period) - floor(last / period))) or 0
  end
  local at = max(exact_now, last or 0)
  return {
    capacity = limit, left = at > exact_now and 0 or limit - used_at(at),
    wait = function(cost)
      local ahead = ceil((used_at(at) + cost - limit) / limit - EPSILON)
      return (ahead > 0 and (floor(at / period) + ahead) * period or at) - exact_now
    end,
    spend = function(cost, after)
      at = max(at, exact_now + after)
      last, spent = at, max(0, used_at(at) + cost)
      meter.write(ctx, key, at - exact_now + period * (1 + spent / limit), last, spent)
    end,
  }
end

function windows.sliding_counter(ctx, key, limit, period)
  local exact_now = ctx.now_us / 1000
  local last, before, spent = meter.read(ctx, key)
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
      meter.write(ctx, key, at - exact_now + period * (2 + spent / limit), last, before, spent)
    end,
  }
end

-- A member is the running total before and after a request, and when it was written. Its score is the
-- request's time. So the cost in the window is one subtraction, and the wait is a binary search.
function windows.sliding_log(ctx, key, limit, period)
  local exact_now = ctx.now_us / 1000
  local function totals_at(rank)
    local found = call('ZRANGE', key, rank, rank, 'WITHSCORES')
    local before, after = match(found[1] or '0 0', '(%S+) (%S+)')
    return tonumber(before), tonumber(after), tonumber(found[2]), found[1]
  end
  local newest_before, total, newest, newest_member = totals_at(-1)
  local is_void = util.is_from_the_future(ctx, tonumber(match(newest_member or '', '^%S+ %S+ (%d+)') or ''))
  if is_void then
    total, newest = 0, nil
  end
  local at = max(exact_now, newest or 0)
  local size = is_void and 0 or call('ZCARD', key)
  local stale = is_void and 0 or call('ZCOUNT', key, '-inf', format('%.17g', at - period))
  local used = stale < size and total - totals_at(stale) or 0
  return {
    capacity = limit, left = at > exact_now and 0 or limit - used,
    wait = function(cost)
      if used + cost - limit <= EPSILON then
        return at - exact_now
      end
      local low, high = stale, size - 1
      while low < high do
        local middle = floor((low + high) / 2)
        local _, after = totals_at(middle)
        if total - after + cost - limit <= EPSILON then high = middle else low = middle + 1 end
      end
      local _, _, time = totals_at(low)
      return time + period - exact_now
    end,
    spend = function(cost, after)
      local before, time = total, max(at, exact_now + after)
      if is_void then
        call('UNLINK', key)
      elseif cost < 0 and newest then
        call('ZREM', key, newest_member)
        before, time = newest_before, newest
      end
      if total + cost > before then
        -- A cost above the limit is dated forward, which leaves the window in debt.
        time = time + max(0, cost / limit - 1) * period
        call('ZADD', key, format('%.17g', time), format('%028.6f %.6f %d', before, total + cost, ctx.now))
        call('PEXPIRE', key, util.lifetime(ctx, time - exact_now + period))
      end
      if stale > 0 then
        call('ZREMRANGEBYRANK', key, 0, min(stale, 200) - 1)
      end
    end,
  }
end

return windows
