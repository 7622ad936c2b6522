-- Whether new work may enter.
--
-- A demand is all that one publish asks for one owner in one queue: `queue`, `tenant`, `member`, `tasks`,
-- `bytes`, `cost`, `importance`, and `is_free` if it takes no quota. `tasks_before` and `bytes_before` are
-- what the same publish asks of that queue in earlier demands, and `own_before` the tenant's part of those
-- tasks. A charge is what one tenant's demands cost together.
local util = require('call.util')
local queues = require('records.queue')
local tenants = require('records.tenant')
local resources = require('resources.resource')
local allowance = require('limits.allowance')
local bounds = require('limits.bounds')
local refusals = require('limits.refusals')

local max, refusal, too_large = math.max, refusals.for_now, refusals.too_large

local admission = {}

-- The demands of a publish that is wider than one call. `groups.py` has the order of their words.
-- A cost of -1 says that an earlier demand has carried all of its tenant's.
function admission.read_demands(args, from)
  local demands = {}
  for at = from, #args, 9 do
    local tenant, member = util.split_owner(args[at + 1])
    demands[#demands + 1] = {
      queue = args[at], tenant = tenant, member = member, tasks = tonumber(args[at + 2]),
      bytes = tonumber(args[at + 3]), cost = tonumber(args[at + 4]), importance = tonumber(args[at + 5]),
      tasks_before = tonumber(args[at + 6]), bytes_before = tonumber(args[at + 7]),
      own_before = tonumber(args[at + 8]),
    }
  end
  return demands
end

-- Gives each demand its tenant as `t`. Returns a charge for each tenant that has a rate or a quota.
function admission.charges_for(ctx, demands)
  local charges, by_tenant = {}, {}
  for _, demand in ipairs(demands) do
    local t = tenants.owner_of(ctx, demand)
    local settings, charge = tenants.settings(ctx, t), by_tenant[t.id]
    demand.t, demand.is_deferred = t, allowance.is_deferred(ctx, settings)
    if charge then
      charge.cost = charge.cost + max(0, demand.cost)
    elseif (settings.rate or settings.quota) and demand.cost >= 0 then
      charge = {
        t = t, demand = demand, cost = demand.cost, is_deferred = demand.is_deferred,
        meters = allowance.open(ctx, t.id, settings, demand.is_free),
      }
      by_tenant[t.id], charges[#charges + 1] = charge, charge
    end
  end
  return charges
end

-- A group that is admitted `whole` may pass a rate's burst, and then leaves a debt.
local function check_charge(charge, is_whole)
  for _, meter in ipairs(charge.meters) do
    local is_hard = not is_whole or meter.reason == 'quota' and not charge.is_deferred
    if charge.cost > meter.capacity and is_hard then
      return too_large(charge.t, 'cost', nil, meter.capacity, charge.cost)
    end
  end
  local wait, meter = allowance.wait(charge.meters, charge.cost)
  if meter and not charge.is_deferred then
    return refusal(charge.t, meter.reason, wait, meter.limit, max(0, meter.left), meter.window)
  end
end

function admission.find_refusal(ctx, demands, charges, is_whole)
  for _, charge in ipairs(charges) do
    local refused = check_charge(charge, is_whole)
    if refused and not ctx.rules.dry_run then
      return refused
    end
    charge.would_refuse = refused and refused.reason
  end
  local asked = {}
  for _, demand in ipairs(demands) do
    asked[demand.queue] = asked[demand.queue] or { tasks = 0, bytes = 0 }
    local refused = bounds.check(ctx, demand, asked[demand.queue])
    if refused then
      return refused
    end
  end
end

-- For a call that is merged into a waiting task. The demand is what it adds, and `cost` all that it costs.
function admission.find_refusal_of_increase(ctx, demand, charges, cost)
  local charge, t = not ctx.rules.dry_run and charges[1], demand.t
  local whole = charge and check_charge({ t = t, meters = charge.meters, cost = cost, is_deferred = true })
  return whole or charge and check_charge(charge) or bounds.check_more_bytes(ctx, t, demand.bytes)
end

-- The refusal for a task that asks more tokens of a resource than its rate has in a whole period.
function admission.find_excess_of_tokens(ctx, task)
  for resource, tokens in pairs(task.flow and task.flow.tokens or {}) do
    local key = task.flow.keys and task.flow.keys[resource] or ''
    local limits = resources.rules_of(ctx, key == '' and resource or resource .. '=' .. key)
    if limits and limits.tokens and tokens > limits.tokens[1] then
      return too_large(tenants.owner_of(ctx, task), 'cost', 'tokens ' .. resource, limits.tokens[1], tokens)
    end
  end
end

-- The refusal for work that no wait would help: it would not pass even with every queue empty.
function admission.find_lasting_refusal(ctx, demands, charges, is_whole)
  for _, charge in ipairs(ctx.rules.dry_run and {} or charges) do
    local refused = check_charge(charge, is_whole)
    if refused and refused.reason == 'cost' then
      return refused
    end
  end
  for _, demand in ipairs(demands) do
    local refused = bounds.check_ever_fits(ctx, demand)
    if refused then
      return refused
    end
  end
end

-- Spends the charges. One demand of each tenant notes what it has `paid`, for a refund.
function admission.pay(charges)
  for _, charge in ipairs(charges) do
    if charge.would_refuse then
      queues.count(charge.t.q, 'dry_run:' .. charge.would_refuse)
    elseif not charge.is_deferred then
      allowance.spend(charge.meters, charge.cost)
      charge.demand.paid = charge.cost
    end
  end
end

return admission
