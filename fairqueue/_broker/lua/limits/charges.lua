-- What a task has been charged, so that it can be settled or refunded in the period that it was paid in.
--
-- A task's `billing` (`records/task.lua`) has, where they apply:
--   is_retry    it is not counted among its tenant's tasks
--   is_free     it takes no quota, and adds no cost
--   at          when it was charged, if that is not in the hour in which it is due
--   refund_on   the outcomes that give its cost back, joined by spaces
--
-- The tries of a task with `refund_on` share a ledger, which is JSON in the hash `ledgers`:
--   refund_on
--   open      the tries that have not ended. A retry may end before the try that sent it is heard of.
--   outcome   the final one, once a try has had that
--   hours     by the hour of the charge: {cost, what the quota was charged}
local calendar = require('call.calendar')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local deferral = require('limits.deferral')
local quotas = require('limits.quotas')

local call, floor = redis.call, math.floor

local HOUR_MS = calendar.HOUR_MS
-- A try that ends in any other way is followed by another, or is not the task's own doing.
local FINAL = {
  succeeded = 'succeeded', failed = 'failed', timed_out = 'failed', lapsed = 'failed',
  expired = 'expired', revoked = 'revoked', dead = 'dead', undecodable = 'dead',
}

local charges = {}

local function has(task, field)
  return task.billing and task.billing[field]
end

charges.has = has

function charges.time_of(task)
  return has(task, 'at') or task.due
end

-- Says when the task was charged, if its due time is or will be this one. That may change its size.
function charges.pin(task, at, due)
  if floor(at / HOUR_MS) ~= floor((has(task, 'at') or due) / HOUR_MS) then
    task.billing = task.billing or {}
    task.billing.at = at
    tasks.repack_tail(task)
  end
end

local function change_ledger(ctx, t, id, change)
  local field = t.id .. ' ' .. id
  local stored = call('HGET', ctx.keys.ledgers, field)
  local ledger = stored and cjson.decode(stored) or { open = 0, hours = {} }
  change(ledger)
  if ledger.open > 0 then
    call('HSET', ctx.keys.ledgers, field, cjson.encode(ledger))
  elseif stored then
    call('HDEL', ctx.keys.ledgers, field)
  end
end

-- Notes a cost that the task has been charged at this time. `opens` is for a try that has just been accepted.
function charges.note(ctx, t, task, cost, at, is_from_quota, opens)
  if has(task, 'refund_on') then
    change_ledger(ctx, t, tasks.id_of(task), function(ledger)
      local hour = string.format('%d', at / HOUR_MS)
      local sums = ledger.hours[hour] or { 0, 0 }
      local spent = is_from_quota and tenants.settings(ctx, t).quota and cost or 0
      ledger.hours[hour] = { sums[1] + cost, sums[2] + spent }
      ledger.open, ledger.refund_on = ledger.open + (opens and 1 or 0), task.billing.refund_on
    end)
  end
end

-- For a try that leaves for another store. Returns what its ledger has so far, as text, or nil.
function charges.take_ledger(ctx, t, task)
  local taken
  if has(task, 'refund_on') then
    change_ledger(ctx, t, tasks.id_of(task), function(ledger)
      taken = cjson.encode({ hours = ledger.hours, outcome = ledger.outcome })
      ledger.open, ledger.hours = ledger.open - 1, {}
    end)
  end
  return taken
end

-- For a try that has come from another store, with what `take_ledger` gave there.
function charges.add_ledger(ctx, t, task, taken)
  change_ledger(ctx, t, tasks.id_of(task), function(ledger)
    local other = cjson.decode(taken)
    for hour, sums in pairs(other.hours) do
      local own = ledger.hours[hour] or { 0, 0 }
      ledger.hours[hour] = { own[1] + sums[1], own[2] + sums[2] }
    end
    ledger.open, ledger.refund_on = ledger.open + 1, task.billing.refund_on
    ledger.outcome = ledger.outcome or other.outcome
  end)
end

-- What a task adds to its tenant's cost when it is accepted. A deferred one is charged when it starts.
function charges.on_arrival(task)
  return (task.is_deferred or has(task, 'is_free')) and 0 or task.cost
end

-- Adds to a tenant's quota use, or takes from it, if that time is in its current period.
function charges.change_quota(ctx, tenant, settings, amount, at)
  local meter = amount ~= 0 and settings.quota and quotas.open(ctx, tenant, settings.quota)
  if meter and at >= meter.starts_at and at < meter.starts_at + meter.window then
    meter.spend(amount)
    if amount < 0 then
      deferral.wake(ctx, tenant)
    end
  end
end

local function refund(ctx, t, ledger)
  for hour, sums in pairs(ledger.hours) do
    usage.add(ctx, t.id, 'extra_cost', -sums[1], hour * HOUR_MS)
    charges.change_quota(ctx, t.id, tenants.settings(ctx, t), -sums[2], hour * HOUR_MS)
  end
end

-- For a try that has ended in any way. `ref` is given if it has a ledger.
function charges.close(ctx, t, outcome, ref)
  local final = FINAL[outcome]
  if final == 'failed' or final == 'dead' then
    usage.add(ctx, t.id, 'failed', 1)
  end
  if ref then
    change_ledger(ctx, t, tasks.id_of({ ref = ref }), function(ledger)
      ledger.open, ledger.outcome = ledger.open - 1, ledger.outcome ~= 'succeeded' and final or ledger.outcome
      if ledger.open == 0 and ledger.outcome and string.find(ledger.refund_on, ledger.outcome, 1, true) then
        refund(ctx, t, ledger)
      end
    end)
  end
end

return charges
