-- The short way for the commonest publish under load: one task, due now, that joins the back of a lane
-- which has others, far from any limit. That changes no index, so it only adds to the records' counts.
--
-- It declines everything else before it writes, and `life/publishing.lua` then goes the whole way. So a
-- feature that this knows nothing of needs only a reason here to decline. A test holds that the two
-- ways store the same.
local keys = require('call.keys')
local packing = require('call.packing')
local rules = require('call.rules')
local util = require('call.util')
local lane_records = require('records.lane')
local member_records = require('records.member')
local queues = require('records.queue')
local senders = require('records.sender')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local allowance = require('limits.allowance')
local room = require('limits.room')

local call = redis.call

-- The last tenth of a queue's or a tenant's bound has rules of its own.
local OPEN_TO_ALL = 0.9

local appending = {}

local function is_far_from(ctx, queue, measure, bound, held)
  return not bound
    or held <= (ctx.keys.shard and room.limit(ctx, queue, measure, bound, false) or bound * OPEN_TO_ALL)
end

local function has_room(ctx, queue, settings, in_queue, bytes, of_tenant)
  local limits = rules.of_queue(ctx, queue)
  return not limits.target_wait and is_far_from(ctx, queue, 'queue_full', limits.max_queued, in_queue)
    and is_far_from(ctx, queue, 'queue_bytes', limits.max_queued_bytes, bytes)
    and of_tenant <= (settings.max_queued or math.huge) * OPEN_TO_ALL
end

-- The words of the HSET that adds the task to its member. Nil if that needs the whole way.
local function with_one_more_of_member(key, member, lane, settings)
  local stored = call('HMGET', key, member_records.TEAM_FIELD, member)
  if stored[1] and stored[2] then
    local team, record, tasks_held = member_records.with_one_more(stored[1], stored[2], lane)
    return team and tasks_held <= (settings.member_max_queued or tasks_held)
      and { key, member_records.TEAM_FIELD, team, member, record }
  end
end

-- `skew` is Redis's clock less the producer's. Returns true if it has accepted the task.
function appending.try(ctx, sender, number, skew, request, overflow)
  local eta, deadline, inherited, id, lane, cost, queue, owner, tail = tasks.read_plain_request(request)
  if not id or eta > 0 or inherited > 0 or deadline > 0 and deadline + skew < ctx.now
    or ctx.has_revokes and call('ZSCORE', ctx.keys.revoked, id) then
    return false
  end
  deadline = deadline > 0 and deadline + skew or 0
  local tenant, member = util.split_owner(owner)
  local key, size = keys.queue(ctx, queue), #tail + #overflow
  local stored = call('HMGET', key, queues.FIELD, tenant)
  if not (stored[1] and stored[2]) then
    return false
  end
  local tenant_record, of_tenant = tenants.with_one_more(stored[2], member and tenants.MEMBERS or lane, size)
  if not tenant_record then
    return false
  end
  local queue_record, seq, in_queue, bytes = queues.with_one_more(ctx, stored[1], size)
  local settings = rules.of_tenant(ctx, tenant)
  if not (queue_record and has_room(ctx, queue, settings, in_queue, bytes, of_tenant)) then
    return false
  end
  local of_member = member and with_one_more_of_member(keys.members(key, tenant), member, lane, settings)
  if member and not of_member then
    return false
  end
  local meters = (settings.rate or settings.quota) and allowance.open(ctx, tenant, settings)
  if meters and (settings.on_limit == 'defer' or not allowance.covers(meters, cost)) then
    return false
  end

  -- On a full Redis this first write fails, and nothing has happened.
  if not tasks.create_queued(ctx, id, lane, seq, deadline, tail, overflow) then
    return false
  end
  senders.note(ctx, sender, number)
  if meters then
    allowance.spend(meters, cost)
  end
  call('RPUSH', keys.lane(key, owner, lane), packing.pack(lane_records.ELEMENT, ctx.now, seq, deadline, id))
  call('HSET', key, queues.FIELD, queue_record, tenant, tenant_record)
  if member then
    call('HSET', unpack(of_member))
  end
  usage.add_tasks(ctx, tenant, 1, cost)
  return true
end

return appending
