-- Start-time fair queuing, billed afterwards.
--
-- A tenant's `used` is the nanoseconds that its tasks have run, over its weight. Its rank adds an
-- estimate for each task that it has running. Of the tenants that are not at their share of the slots
-- (`fairness/choosing.lua`), the one with the least rank goes next. So of two tenants that stay
-- runnable, neither's `used` comes to lead the other's by much more than
--   slots x longest task / the lesser weight
-- however long the run: when one last started a task, it led by at most the other's estimates, or the
-- other held its share already, and it can since have been billed only for the slots that it then held.
--
-- The queue's clock follows the `used` of the tenant that is next, and never falls. Estimates stay out
-- of it: one long task would otherwise push it, and with it every newcomer, far ahead of a flood of
-- short tasks. A tenant that becomes runnable is lifted to the clock, so idleness earns no credit.
--
-- A tenant is `among` the others of its queue. The same rules hold for a member among its team.
local keys = require('call.keys')
local tenants = require('records.tenant')
local newcomers = require('fairness.newcomers')

local call, min, max = redis.call, math.min, math.max

-- Clocks are rebased here, and debt is capped, so that a double keeps every nanosecond.
local REBASE_AT, MOST_DEBT = 2 ^ 51, 2 ^ 51
local FIRST_ESTIMATE_US, TOLD_FOR_MS = 1000000, 30000
local NO_LINES = {}

local clock = {}

function clock.estimate_us(t)
  if t.estimate_us > 0 then
    return t.estimate_us
  end
  return t.among.estimate_us > 0 and t.among.estimate_us or FIRST_ESTIMATE_US
end

-- A decaying maximum. If it leant low, long tasks would start in a rush before their first bill.
function clock.revise_estimate(of, took_us)
  of.estimate_us = max(took_us, math.floor((of.estimate_us * 3 + took_us) / 4))
end

function clock.rank(t)
  if t.running == 0 or t.among.rules.by_cost then
    return t.used
  end
  return t.used + min(MOST_DEBT, t.running * clock.estimate_us(t) * 1000 / t.weight)
end

function clock.bill(t, us)
  local q = t.among
  t.used = max(0, min(t.used + us * 1000 / t.weight, q.clock + MOST_DEBT))
  if t.used > q.most_used then
    q.most_used = t.used
  end
end

-- Each tenant lands a nanosecond after the last, which serves newcomers in the order that they came.
function clock.lift(t)
  local q = t.among
  if t.used <= max(q.clock, q.lifted) then
    q.lifted = max(q.clock, q.lifted + 1)
    t.used = q.lifted
  end
end

-- What the tenant is ahead or behind by is worker time, so a new weight changes how long that lasts.
function clock.set_weight(t, weight)
  local q, ratio = t.q, t.weight / weight
  local lead = t.used - q.clock
  t.used = max(0, q.clock + min(MOST_DEBT, lead * (lead > 0 and ratio or min(ratio, 1))))
  t.weight, t.is_at_share, q.most_used = weight, false, max(q.most_used, t.used)
end

-- Tenants move to the new epoch as they are read, and `upkeep/passes.lua` reads them all.
local function rebase(q)
  local shift = q.clock
  q.epoch, q.extra.shift, q.extra.pass, q.extra.is_rebasing = q.epoch + 1, shift, '0', true
  q.extra.base = q.extra.base and q.extra.base + shift
  q.clock, q.lifted, q.most_used = 0, 0, max(0, q.most_used - shift)
  q.unpaid, q.unpaid_until, q.inherited_until, q.wakes = 0, 0, 0, true
  for _, t in pairs(q.tenants) do
    tenants.move_to_epoch(tenants.touch(t))
  end
end

function clock.move_to(q, used)
  if used > q.clock and not q.extra.is_rebasing then
    if q.unpaid > 0 then
      newcomers.fade(q, used)
    end
    q.clock = used
  end
end

-- Returns true if it did.
function clock.rebase_if_due(q)
  if q.clock >= REBASE_AT and not q.extra.is_rebasing then
    rebase(q)
    return true
  end
end

local function used_at_head(ctx, q, line)
  local id = call('ZRANGE', keys.ready(q.key, line), '0', '0')[1]
  return id and tenants.peek(ctx, q, id).used or q.clock
end

-- Whether it keeps time with other shards (`fairness/following.lua`).
function clock.is_told(ctx, q)
  return q.extra.told_at and ctx.now - q.extra.told_at < TOLD_FOR_MS
end

-- Brings the clock up to date without starting a task.
function clock.advance(ctx, q)
  if q.extra.told_at and clock.is_told(ctx, q) then
    return
  end
  local least = q.main_line.count > 0 and used_at_head(ctx, q, '')
  for line, totals in pairs(q.extra.lines or NO_LINES) do
    if totals.count > 0 then
      least = min(least or math.huge, used_at_head(ctx, q, line))
    end
  end
  if least then
    clock.move_to(q, least)
  else
    -- With nobody runnable there is nobody to repay, so the clock passes every debt.
    clock.move_to(q, q.most_used)
    q.unpaid = 0
  end
end

return clock
