-- Whether new work may enter.
--
-- A demand is all that one publish asks for one owner in one queue: `queue`, `tenant`, `member`, `tasks`,
-- `bytes`, `cost`, `importance`, and `is_free` if it takes no quota. `tasks_before` and `bytes_before` are
-- what the same publish asks of that queue in earlier demands, and `own_before` the tenant's part of those
-- tasks. A charge is what one tenant's demands cost together.
local util = require('call.util')
local member_records = require('records.member')
local queues = require('records.queue')
local tenants = require('records.tenant')
local resources = require('resources.resource')
local allowance = require('limits.allowance')
local shedding = require('limits.shedding')

local floor, min, max = math.floor, math.min, math.max

local admission = {}

local function refusal(t, reason, wait, limit, remaining, window)
  return { t = t, reason = reason, wait = wait, limit = limit, remaining = remaining, window = window }
end

-- Work that can never pass has no wait, and what it asked for in place of what remains.
local function too_large(t, reason, bound_name, bound, asked)
  return { t = t, reason = reason, limit = bound, remaining = asked, bound = bound_name }
end

-- The reply that `refusals.py` parses.
function admission.reply(ctx, refused)
  local function text(number)
    return number and tostring(number) or ''
  end
  return {
    refused.reason, refused.t.q.name, refused.t.id, text(refused.wait), text(refused.limit),
    text(refused.remaining), text(refused.window),
    text(refused.wait and math.ceil(ctx.now_us / 1000 + refused.wait)), refused.bound or '', refused.member,
  }
end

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

-- The last tenth of a queue's bound is for tenants that hold under a hundredth of it, or nothing.
-- So is that of a tenant's bound for its members.
local function is_past_bound(bound, total, own, asked, tasks)
  local before_last = own + asked - asked / tasks
  local is_small = before_last == 0 or before_last < bound / 100
  return total + asked > (is_small and bound or bound - floor(bound / 10))
end

-- What counts toward a tenant's or a queue's bound. The gaps that revoked tasks leave in a lane are a
-- few bytes each, so they count only past a whole bound of their own.
local function holdings(of, bound)
  local count = of.queued + of.scheduled + of.staged + of.unreported
  return of.gaps > bound and count + of.gaps - bound or count
end

-- About when one task will have left.
local function wait_for_room(t)
  return min(60000, max(1000, (t.estimate_us > 0 and t.estimate_us or t.q.estimate_us) / 1000))
end

local function for_member(refused, demand)
  refused.member = demand.member
  return refused
end

-- What the demand's member holds, or else its tenant's other tasks. Nil if the tenant has no members.
local function holdings_of_member(ctx, demand, of_tenant)
  if demand.member then
    local m = member_records.peek(ctx, demand.t, demand.member)
    return m.tasks - m.running
  elseif demand.t.extra.has_team then
    local team = member_records.team_of(ctx, demand.t)
    return max(0, of_tenant - team.tasks + team.running)
  end
end

local function check_own_bounds(ctx, demand, own, of_member)
  local t, tasks = demand.t, demand.tasks
  local settings = tenants.settings(ctx, t)
  local bound = demand.member and settings.member_max_queued
  if bound and of_member + tasks > bound then
    return for_member(refusal(t, 'member_full', wait_for_room(t), bound, max(0, bound - of_member)), demand)
  end
  bound = settings.max_queued
  if bound and own + tasks > bound then
    return refusal(t, 'tenant_full', wait_for_room(t), bound, max(0, bound - own))
  elseif bound and of_member and is_past_bound(bound, own, of_member, tasks, tasks) then
    return for_member(refusal(t, 'tenant_full', wait_for_room(t), bound, 0), demand)
  end
end

-- A member with little waiting is a victim of its tenant's wait, not its cause.
local function may_be_shed(demand, of_member)
  local t = demand.t
  return not demand.member or of_member > 1 and of_member >= min(32, t.queued / max(1, t.team.size))
end

-- `asked` is what earlier demands of this call ask of the same queue: in all, and under each tenant's record.
local function check_bounds(ctx, demand, asked)
  local t = demand.t
  local q, bound = t.q, tenants.settings(ctx, t).max_queued
  local limits = q.rules
  local own = holdings(t, bound or limits.max_queued)
  local of_member = holdings_of_member(ctx, demand, own)
  own = own + (asked[t] or 0)
  local refused = check_own_bounds(ctx, demand, own, of_member)
  if refused then
    return refused
  end
  bound = limits.max_queued
  if is_past_bound(bound, holdings(q, bound) + asked.tasks, own, demand.tasks, demand.tasks) then
    return refusal(t, 'queue_full', wait_for_room(t), bound, 0)
  end
  bound = limits.max_queued_bytes
  if bound and is_past_bound(bound, q.bytes + asked.bytes, t.bytes, demand.bytes, demand.tasks) then
    return refusal(t, 'queue_bytes', wait_for_room(t), bound, 0)
  end
  asked.tasks, asked.bytes = asked.tasks + demand.tasks, asked.bytes + demand.bytes
  asked[t] = (asked[t] or 0) + demand.tasks
  local wait = limits.target_wait and may_be_shed(demand, of_member)
    and shedding.wait(ctx, t, demand.importance)
  return wait and refusal(t, 'overloaded', wait)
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
    local refused = check_bounds(ctx, demand, asked[demand.queue])
    if refused then
      return refused
    end
  end
end

-- For a call that is merged into a waiting task. The demand is what it adds, and `cost` all that it costs.
function admission.find_refusal_of_increase(ctx, demand, charges, cost)
  local charge, t = not ctx.rules.dry_run and charges[1], demand.t
  local whole = charge and check_charge({ t = t, meters = charge.meters, cost = cost, is_deferred = true })
  local refused = whole or charge and check_charge(charge)
  local bound = t.q.rules.max_queued_bytes
  local is_full = bound and demand.bytes > 0 and is_past_bound(bound, t.q.bytes, t.bytes, demand.bytes, 1)
  if is_full and not refused then
    return refusal(t, 'queue_bytes', wait_for_room(t), bound, 0)
  end
  return refused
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
    local t, tasks, before = demand.t, demand.tasks, demand.tasks_before
    local settings, own = tenants.settings(ctx, t), demand.own_before + tasks
    local bound = demand.member and settings.member_max_queued
    -- A bound of 0 closes something for a while, so one task there may try again.
    if tasks > 1 and bound and tasks > bound then
      return for_member(too_large(t, 'cost', 'member', bound, tasks), demand)
    end
    bound = own > 1 and settings.max_queued
    if bound and own > bound then
      return too_large(t, 'cost', 'tenant', bound, own)
    elseif bound and (demand.member or own > tasks)
      and is_past_bound(bound, own - tasks, 0, tasks, tasks) then
      return too_large(t, 'cost', 'members', bound, own)
    end
    bound = t.q.rules.max_queued
    if before + tasks > 1 and is_past_bound(bound, before, 0, tasks, tasks) then
      return too_large(t, 'cost', 'queue', bound, before + tasks)
    end
    bound = t.q.rules.max_queued_bytes
    if bound and is_past_bound(bound, demand.bytes_before, 0, demand.bytes, tasks) then
      return too_large(t, 'message_size', 'queue_bytes', bound, demand.bytes_before + demand.bytes)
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
