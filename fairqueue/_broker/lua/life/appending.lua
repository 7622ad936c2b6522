-- The short way for the commonest publish under load: one task, due now, that joins the back of a lane
-- which has others, far from any limit. That changes no index, so it only adds to the records' counts.
--
-- It declines everything else before it writes, and `scripts/enqueue.lua` then goes the whole way. So a
-- feature that this knows nothing of needs only a reason here to decline. A test holds that the two
-- ways store the same.
local keys = require('call.keys')
local packing = require('call.packing')
local rules = require('call.rules')
local queues = require('records.queue')
local senders = require('records.sender')
local tasks = require('records.task')
local tenants = require('records.tenant')
local allowance = require('limits.allowance')
local lanes = require('life.lanes')

local call = redis.call

-- The last tenth of a queue's bound has rules of its own.
local OPEN_TO_ALL = 0.9

local appending = {}

local function has_room(limits, settings, in_queue, bytes, of_tenant)
  return not limits.target_wait and in_queue <= limits.max_queued * OPEN_TO_ALL
    and bytes <= (limits.max_queued_bytes or math.huge) * OPEN_TO_ALL
    and of_tenant <= (settings.max_queued or of_tenant)
end

-- `skew` is Redis's clock less the producer's. Returns true if it has accepted the task.
function appending.try(ctx, sender, number, skew, request, overflow)
  local eta, deadline, inherited, id, lane, cost, queue, tenant, tail = tasks.read_plain_request(request)
  if not id or eta > 0 or inherited > 0 or deadline > 0 and deadline + skew < ctx.now
    or ctx.has_revokes and call('ZSCORE', ctx.keys.revoked, id) then
    return false
  end
  deadline = deadline > 0 and deadline + skew or 0
  local key, size = keys.queue(ctx, queue), #tail + #overflow
  local stored = call('HMGET', key, queues.FIELD, tenant)
  if not (stored[1] and stored[2]) then
    return false
  end
  local tenant_record, of_tenant = tenants.with_one_more(stored[2], lane, size)
  if not tenant_record then
    return false
  end
  local queue_record, seq, in_queue, bytes = queues.with_one_more(ctx, stored[1], size)
  local settings = rules.of_tenant(ctx, tenant)
  if not (queue_record and has_room(rules.of_queue(ctx, queue), settings, in_queue, bytes, of_tenant)) then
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
  call('RPUSH', keys.lane(key, tenant, lane), packing.pack(lanes.ELEMENT, ctx.now, seq, deadline, id))
  call('HSET', key, queues.FIELD, queue_record, tenant, tenant_record)
  return true
end

return appending
