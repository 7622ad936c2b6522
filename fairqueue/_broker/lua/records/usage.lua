-- What each tenant has used, by UTC day. `usage.py` reads it.
--
-- A tenant has a hash for each month. A field is the day of the month, from 0, and a figure's letter.
-- A month is named by its first day, and has a sorted set of its tenants. `usage-months` has each by its end.
-- Nothing here has an expiry, since a full Redis may evict any key that has one.
local calendar = require('call.calendar')
local keys = require('call.keys')
local util = require('call.util')

local call, format, floor = redis.call, string.format, math.floor

local DAY_MS = calendar.DAY_MS
-- `extra_cost` is the cost less the tasks, so a task that costs 1 takes one write.
local LETTERS = { tasks = 't', extra_cost = 'c', worker_us = 'w', failed = 'f', refused = 'r' }

local usage = {}

-- By the keys of each store or shard: the names for the day that was last written.
local by_keys = {}

local function names_for(ctx, at)
  local day, last = floor(at / DAY_MS), by_keys[ctx.keys]
  if not last or last.day ~= day then
    local month, next_month = calendar.month_around(day)
    last = { day = day, month = month, next_month = next_month, fields = {} }
    last.prefix, by_keys[ctx.keys] = keys.usage(ctx, month, ''), last
    for figure, letter in pairs(LETTERS) do
      last.fields[figure] = format('%d%s', day - month, letter)
    end
  end
  return last
end

-- `at` is optional, for an amount that belongs to an earlier time.
function usage.add(ctx, tenant, figure, by, at)
  if by == 0 or ctx.rules.keep_usage == 0 then
    return
  end
  local names, is_whole = names_for(ctx, at or ctx.now), figure ~= 'extra_cost'
  local amount = by == 1 and '1' or format(is_whole and '%d' or '%.17g', by)
  local total = call(is_whole and 'HINCRBY' or 'HINCRBYFLOAT', names.prefix .. tenant, names.fields[figure],
    amount)
  if total - by < 1e-6 and by - total < 1e-6 then -- It is the day's first.
    call('ZADD', keys.usage(ctx, names.month), '0', tenant)
    call('ZADD', ctx.keys.usage_months, util.int(names.next_month), util.int(names.month))
  end
end

function usage.add_tasks(ctx, tenant, count, cost, at)
  usage.add(ctx, tenant, 'tasks', count, at)
  if cost ~= count then
    usage.add(ctx, tenant, 'extra_cost', cost - count, at)
  end
end

-- Removes some of a month whose last day is no longer kept. Returns true if there may be more.
function usage.forget_old(ctx)
  local first_kept = floor(ctx.now / DAY_MS) - ctx.rules.keep_usage
  local month = util.members_up_to(ctx.keys.usage_months, first_kept, 1)[1]
  if not month then
    return false
  end
  local popped = call('ZPOPMIN', keys.usage(ctx, month), '100')
  for i = 1, #popped, 2 do
    call('UNLINK', keys.usage(ctx, month, popped[i]))
  end
  if not popped[1] then
    call('ZREM', ctx.keys.usage_months, month)
  end
  return true
end

return usage
