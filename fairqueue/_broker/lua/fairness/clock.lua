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
-- Each line that needs resources has a clock and accounts of its own, billed for its time alone. They
-- decide who gets a resource while it is scarce.
local keys = require('call.keys')
local tenants = require('records.tenant')
local resources = require('resources.resource')
local newcomers = require('fairness.newcomers')

local call, min, max = redis.call, math.min, math.max

-- Clocks are rebased here, and debt is capped, so that a double keeps every nanosecond.
local REBASE_AT, MOST_DEBT = 2 ^ 51, 2 ^ 51
local FIRST_ESTIMATE_US = 1000000
local NO_LINES = {}

local clock = {}

function clock.estimate_us(t)
  if t.estimate_us > 0 then
    return t.estimate_us
  end
  return t.q.estimate_us > 0 and t.q.estimate_us or FIRST_ESTIMATE_US
end

-- A decaying maximum. If it leant low, long tasks would start in a rush before their first bill.
function clock.revise_estimate(of, took_us)
  of.estimate_us = max(took_us, math.floor((of.estimate_us * 3 + took_us) / 4))
end

-- `account` is the tenant itself, or its account in a line.
function clock.rank(t, account)
  if account.running == 0 or t.q.rules.by_cost then
    return account.used
  end
  return account.used + min(MOST_DEBT, account.running * clock.estimate_us(t) * 1000 / t.weight)
end

function clock.bill(t, line, us)
  local q, amount = t.q, us * 1000 / t.weight
  t.used = min(t.used + amount, q.clock + MOST_DEBT)
  if t.used > q.most_used then
    q.most_used = t.used
  end
  local account = line ~= '' and t.extra.lines and t.extra.lines[line]
  if account then
    account.used = min(account.used + amount, q.extra.lines[line].clock + MOST_DEBT)
  end
end

-- Each account lands a nanosecond after the last, which serves newcomers in the order that they came.
-- `owner` is the queue, or the totals of a line.
function clock.lift(account, owner)
  if account.used <= max(owner.clock, owner.lifted) then
    owner.lifted = max(owner.clock, owner.lifted + 1)
    account.used = owner.lifted
  end
end

-- What the tenant is ahead or behind by is worker time, so a new weight changes how long that lasts.
function clock.set_weight(t, weight)
  local q, ratio = t.q, t.weight / weight
  local function rescale(account, now)
    local most_ratio = account.used > now and ratio or 1
    account.used = max(0, now + min(MOST_DEBT, (account.used - now) * min(ratio, most_ratio)))
  end
  rescale(t, q.clock)
  for line, account in pairs(t.extra.lines or NO_LINES) do
    rescale(account, q.extra.lines[line].clock)
  end
  t.weight, t.is_at_share, q.most_used = weight, false, max(q.most_used, t.used)
end

-- Tenants move to the new epoch as they are read, and `upkeep/passes.lua` reads them all.
local function rebase(q)
  local shift = q.clock
  q.epoch, q.extra.shift, q.extra.pass, q.extra.is_rebasing = q.epoch + 1, shift, '0', true
  q.clock, q.lifted, q.most_used = 0, 0, max(0, q.most_used - shift)
  q.unpaid, q.unpaid_until, q.inherited_until, q.wakes = 0, 0, 0, true
  for _, totals in pairs(q.extra.lines or NO_LINES) do
    totals.shift, totals.clock, totals.lifted = totals.clock, 0, 0
  end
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
  local highest = q.clock
  if q.extra.lines then
    for _, totals in pairs(q.extra.lines) do
      highest = max(highest, totals.clock)
    end
  end
  if highest >= REBASE_AT and not q.extra.is_rebasing then
    rebase(q)
    return true
  end
end

local function used_at_head(ctx, q, line)
  local id = call('ZRANGE', keys.ready(q.key, line), '0', '0')[1]
  return id and tenants.peek(ctx, q, id).used or q.clock
end

-- Brings the clock up to date without starting a task.
function clock.advance(ctx, q)
  local least = q.main_line.count > 0 and used_at_head(ctx, q, '')
  for line, totals in pairs(q.extra.lines or NO_LINES) do
    -- Tenants that a resource holds back are not runnable, and must not hold the clock back.
    if totals.count > 0 and not resources.is_line_scarce(ctx, line) then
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

-- The same for the clock of a line. Returns the tenant that has had least of it.
function clock.advance_line(ctx, q, line)
  local key = keys.resource_use(q.key, line)
  local id = call('ZRANGE', key, '0', '0')[1]
  local t = id and tenants.peek(ctx, q, id)
  local account = t and t.extra.lines and t.extra.lines[line]
  if account and account.is_member then
    local totals = q.extra.lines[line]
    totals.clock = q.extra.is_rebasing and totals.clock or max(totals.clock, account.used)
    return t
  elseif id then
    call('ZREM', key, id) -- Redis has evicted the record.
  end
end

return clock
