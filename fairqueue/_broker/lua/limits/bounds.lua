-- The bounds of a member, a tenant and a queue, and shedding. Each check of a demand (`limits/admission.lua`)
-- returns its refusal, if there is one.
local member_records = require('records.member')
local tenants = require('records.tenant')
local refusals = require('limits.refusals')
local room = require('limits.room')
local shedding = require('limits.shedding')

local floor, min, max = math.floor, math.min, math.max
local refusal, too_large = refusals.for_now, refusals.too_large

local bounds = {}

-- The last tenth of a queue's bound is for tenants that hold under a hundredth of it, or nothing.
-- So is that of a tenant's bound for its members.
local function is_small(bound, own, asked, tasks)
  local before_last = own + asked - asked / tasks
  return before_last == 0 or before_last < bound / 100
end

local function limit_for(bound, small)
  return small and bound or bound - floor(bound / 10)
end

local function is_past_bound(bound, total, own, asked, tasks)
  return total + asked > limit_for(bound, is_small(bound, own, asked, tasks))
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

-- One of the queue's two bounds. A refusal that `lacks` is a shard's, and the others may have the room.
local function check_measure(ctx, t, measure, bound, held, asked, small)
  local limit = limit_for(bound, small)
  if held + asked > (ctx.keys.shard and room.limit(ctx, t.q.name, measure, bound, small) or limit) then
    local refused = refusal(t, measure, wait_for_room(t), bound, 0)
    refused.lacks = held + asked <= limit and { amount = asked, is_small = small }
    return refused
  end
end

-- `own` is what the tenant holds, and `earlier` what this call has asked already.
local function check_queue(ctx, t, own, tasks, bytes, earlier)
  local q = t.q
  local bound, of_bytes = q.rules.max_queued, q.rules.max_queued_bytes
  return check_measure(ctx, t, 'queue_full', bound, holdings(q, bound), earlier.tasks + tasks,
      is_small(bound, own, tasks, tasks))
    or of_bytes and check_measure(ctx, t, 'queue_bytes', of_bytes, q.bytes, earlier.bytes + bytes,
      is_small(of_bytes, t.bytes, bytes, tasks)) or nil
end

-- The queue's own two bounds, and nothing else.
function bounds.check_queue(ctx, t, tasks, bytes)
  return check_queue(ctx, t, holdings(t, t.q.rules.max_queued), tasks, bytes, { tasks = 0, bytes = 0 })
end

-- A shard's units that it would not need with `more` in the queue. Below 0, it lacks that many.
function bounds.spare_units(ctx, q, measure, small, more)
  local bound, held = q.rules.max_queued_bytes, q.bytes
  if measure == 'queue_full' then
    bound, held = q.rules.max_queued, holdings(q, q.rules.max_queued)
  end
  local needed = bound and room.units_for(ctx, held + more, bound, small) or 0
  return room.units(ctx, q.name, measure) - needed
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

-- A member with little waiting is a victim of its tenant's wait, not its cause. But a backlog of under two
-- tasks a member is all of theirs, or a new id for each task would never be shed.
local function may_be_shed(demand, of_member)
  local t = demand.t
  return not demand.member or of_member > 1 and of_member >= min(32, t.queued / max(1, t.team.size))
    or t.extra.shed and t.queued < 2 * member_records.count_with_work(t.team)
end

-- `asked` is what earlier demands of this call ask of the same queue: in all, and under each tenant's record.
function bounds.check(ctx, demand, asked)
  local t = demand.t
  local limits, bound = t.q.rules, tenants.settings(ctx, t).max_queued
  local own = holdings(t, bound or limits.max_queued)
  local of_member = holdings_of_member(ctx, demand, own)
  own = own + (asked[t] or 0)
  local refused = check_own_bounds(ctx, demand, own, of_member)
    or check_queue(ctx, t, own, demand.tasks, demand.bytes, asked)
  if refused then
    return refused
  end
  asked.tasks, asked.bytes = asked.tasks + demand.tasks, asked.bytes + demand.bytes
  asked[t] = (asked[t] or 0) + demand.tasks
  local wait = limits.target_wait and may_be_shed(demand, of_member)
    and shedding.wait(ctx, t, demand.importance)
  return wait and refusal(t, 'overloaded', wait)
end

function bounds.check_more_bytes(ctx, t, bytes)
  local bound = t.q.rules.max_queued_bytes
  if bound and bytes > 0 then
    return check_measure(ctx, t, 'queue_bytes', bound, t.q.bytes, bytes, is_small(bound, t.bytes, bytes, 1))
  end
end

-- Whether it would pass with every queue empty.
function bounds.check_ever_fits(ctx, demand)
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

return bounds
