-- Whether new work may enter. A claim is all that one publish asks for one tenant in one queue.
-- A refusal is {reason, queue, tenant, wait, limit, remaining, window, when the wait ends}, all as
-- text. Work that can never pass has no wait, and what it asked for in place of `remaining`. If a
-- bound is the cause, the bound's name follows.
--@include allowance
--@include arrivals
--@include shedding

local function refusal(t, reason, wait, limit, remaining, window)
  return { reason, t.q.name, t.id, tostring(wait or ''), tostring(limit or ''),
    tostring(remaining or ''), tostring(window or ''), tostring(wait and ceil(exact_now + wait) or '') }
end

-- The last tenth of a queue's bound is for tenants that hold under a hundredth of it, or nothing.
local function is_past_bound(bound, total, own, asked, tasks)
  local before_last = own + asked - asked / tasks
  local is_small = before_last == 0 or before_last < bound / 100
  return total + asked > (is_small and bound or bound - floor(bound / 10))
end

local function check_bounds(claim, asked)
  local t, limits = claim.t, claim.t.q.rules
  local state, queue = t.state, t.q.state
  local own, bound = state.queued + state.scheduled, settings_of(t.id).max_queued
  -- About when one task will have left.
  local wait = min(60000, max(1000, (state.estimate or queue.estimate or 0) / 1000))
  if bound and own + claim.tasks > bound then
    return refusal(t, 'tenant_full', wait, bound, max(0, bound - own))
  end
  local total = queue.queued + queue.scheduled + asked.tasks
  if is_past_bound(limits.max_queued, total, own, claim.tasks, claim.tasks) then
    return refusal(t, 'queue_full', wait, limits.max_queued, 0)
  end
  bound = limits.max_queued_bytes
  if bound and is_past_bound(bound, queue.bytes + asked.bytes, state.bytes, claim.bytes, claim.tasks) then
    return refusal(t, 'queue_bytes', wait, bound, 0)
  end
  asked.tasks, asked.bytes = asked.tasks + claim.tasks, asked.bytes + claim.bytes
  wait = limits.target_wait and shed_wait(t, claim.importance)
  return wait and refusal(t, 'overloaded', wait)
end

local function check_allowance(bill, is_whole)
  for _, meter in ipairs(bill.allowance) do
    if bill.cost > meter.capacity and (not is_whole or meter.reason == 'quota' and not bill.deferred) then
      return refusal(bill.t, 'cost', nil, meter.capacity, bill.cost)
    end
  end
  local wait, meter = allowance_wait(bill.allowance, bill.cost)
  if meter and not bill.deferred then
    return refusal(bill.t, meter.reason, wait, meter.limit, max(0, meter.left), meter.window)
  end
end

-- One bill for each tenant that has a rate or a quota, across its claims.
local function bills_for(claims)
  local bills, by_tenant = {}, {}
  for _, claim in ipairs(claims) do
    local t = claim.t
    local settings = settings_of(t.id)
    if by_tenant[t.id] then
      by_tenant[t.id].cost = by_tenant[t.id].cost + claim.cost
    elseif settings.rate or settings.quota then
      by_tenant[t.id] = {
        t = t, cost = claim.cost, allowance = open_allowance(t.id), deferred = is_deferring(t.id),
      }
      bills[#bills + 1] = by_tenant[t.id]
    end
  end
  return bills
end

-- The refusal for work that no wait would help: it would not pass even with every queue empty.
local function find_lasting_refusal(claims, bills, is_whole)
  local function too_large(t, reason, bound_name, bound, amount)
    local refused = refusal(t, reason, nil, bound, amount)
    refused[#refused + 1] = bound_name
    return refused
  end
  for _, charge in ipairs(rules.dry_run and {} or bills) do
    local refused = check_allowance(charge, is_whole)
    if refused and refused[1] == 'cost' then
      return refused
    end
  end
  local tasks_in, bytes_in = {}, {}
  for _, part in ipairs(claims) do
    local t, q = part.t, part.t.q
    local tasks, bytes = tasks_in[q] or 0, bytes_in[q] or 0
    tasks_in[q], bytes_in[q] = tasks + part.tasks, bytes + part.bytes
    local bound = settings_of(t.id).max_queued
    -- A max_queued of 0 closes a tenant or a queue for a while, so one task there may try again.
    if part.tasks > 1 and bound and part.tasks > bound then
      return too_large(t, 'cost', 'tenant', bound, part.tasks)
    end
    bound = q.rules.max_queued
    if tasks_in[q] > 1 and is_past_bound(bound, tasks, 0, part.tasks, part.tasks) then
      return too_large(t, 'cost', 'queue', bound, tasks_in[q])
    end
    bound = q.rules.max_queued_bytes
    if bound and is_past_bound(bound, bytes, 0, part.bytes, part.tasks) then
      return too_large(t, 'message_size', 'queue_bytes', bound, bytes_in[q])
    end
  end
end

local function find_refusal(claims, bills, is_whole)
  local refused
  for _, bill in ipairs(bills) do
    refused = check_allowance(bill, is_whole)
    if refused and not rules.dry_run then
      return refused
    end
    bill.would_refuse = refused and refused[1]
  end
  local asked = {}
  for _, claim in ipairs(claims) do
    asked[claim.t.q] = asked[claim.t.q] or { tasks = 0, bytes = 0 }
    refused = check_bounds(claim, asked[claim.t.q])
    if refused then
      return refused
    end
  end
end

local function pay(bills)
  for _, bill in ipairs(bills) do
    if bill.would_refuse then
      count(bill.t.q, 'dry_run:' .. bill.would_refuse)
    elseif not bill.deferred then
      spend_allowance(bill.allowance, bill.cost)
    end
  end
end
