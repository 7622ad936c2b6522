-- A worker's leases: one hash, with one expiry for all of them in `lease-times`.
-- The worker numbers its leases, and only that worker's id and that number can renew or end one.
local keys = require('call.keys')
local packing = require('call.packing')
local util = require('call.util')

local call = redis.call

-- The field '*' is the worker's own: fence, suspects, extended_at.
-- A fetch that names a lease below `fence` was given up by its worker, and starts nothing.
-- `suspects` counts its tasks that have been lost with a worker too often.
local OWN_FIELD, OWN = '*', '<ddd'
-- `extended_at` is when its expiry was last moved, which not every one of a run of fetches does.
-- Every other field is a lease: started, billed_us, in_flight, overflow_size, may_repeat, ref, queue,
-- owner, lane, item. `in_flight` is 0, since `flow` has it for each resource. `may_repeat` is 1 if the
-- task may run again after its worker is lost. The rest is copied from the task, so that a renewal or
-- a finish does not read that. JSON may follow: its `flow`, which `flow/uses.lua` describes.
local LEASE = '<dddIBsssss'
local EXTENDED_EVERY_MS = 20

local workers = {}

local function parse_lease(number, stored)
  local started, billed_us, in_flight, overflow_size, may_repeat, ref, queue, owner, lane, item, flow_at =
    packing.unpack(LEASE, stored)
  local tenant, member = util.split_owner(owner)
  return {
    number = number, started = started, billed_us = billed_us, in_flight = in_flight,
    overflow_size = overflow_size, may_repeat = may_repeat == 1,
    ref = ref, queue = queue, tenant = tenant, member = member, lane = lane, item = item ~= '' and item,
    flow = flow_at <= #stored and cjson.decode(string.sub(stored, flow_at)),
  }
end

-- The worker, with those of the numbered leases that it holds in `leases`.
function workers.load(ctx, id, numbers)
  local key = keys.leases(ctx, id)
  local stored = call('HMGET', key, OWN_FIELD, unpack(numbers))
  local own, leases = stored[1] or packing.pack(OWN, 0, 0, 0), {}
  local fence, suspects, extended_at = packing.unpack(OWN, own)
  for i = 1, #numbers do
    leases[numbers[i]] = stored[i + 1] and parse_lease(numbers[i], stored[i + 1]) or nil
  end
  return {
    id = id, key = key, fence = fence, suspects = suspects, extended_at = extended_at, stored = own,
    leases = leases, writes = {}, deletes = {},
  }
end

-- The numbers of some of its leases: all of them, if it has about `most` or fewer.
function workers.lease_numbers(ctx, id, most)
  local numbers, cursor = {}, '0'
  repeat
    local page = call('HSCAN', keys.leases(ctx, id), cursor, 'COUNT', util.int(most))
    for i = 1, #page[2], 2 do
      if page[2][i] ~= OWN_FIELD and #numbers < most then
        numbers[#numbers + 1] = page[2][i]
      end
    end
    cursor = page[1]
  until cursor == '0' or #numbers >= most
  return numbers
end

-- The lease's name among the holders of a resource.
function workers.holder_name(worker, lease)
  return worker.id .. '.' .. lease.number
end

-- Whether the holder is a task whose worker's leases last beyond this time.
function workers.is_leased(ctx, holder_name, beyond)
  local id, number = string.match(holder_name, '^(.+)%.(%d+)$')
  local lapses = id and call('ZSCORE', ctx.keys.lease_times, id)
  return lapses and tonumber(lapses) > beyond and call('HEXISTS', keys.leases(ctx, id), number) == 1
end

function workers.put_lease(worker, lease)
  local writes = worker.writes
  writes[#writes + 1] = lease.number
  writes[#writes + 1] = packing.pack(LEASE, lease.started, lease.billed_us, lease.in_flight,
    lease.overflow_size, lease.may_repeat and 1 or 0, lease.ref, lease.queue, util.owner_of(lease),
    lease.lane, lease.item or '')
  if lease.flow then
    writes[#writes] = writes[#writes] .. cjson.encode(lease.flow)
  end
end

function workers.remove_lease(worker, lease)
  worker.leases[lease.number], worker.deletes[#worker.deletes + 1] = nil, lease.number
end

function workers.extend(ctx, id)
  call('ZADD', ctx.keys.lease_times, util.int(ctx.now + ctx.rules.lease), id)
end

-- `is_alive` says that the worker itself made this call, so any write also extends its leases.
function workers.save(ctx, worker, is_alive)
  local writes = worker.writes
  local own = packing.pack(OWN, worker.fence, worker.suspects, worker.extended_at)
  if worker.deletes[1] then
    call('HDEL', worker.key, unpack(worker.deletes))
  end
  if writes[1] or own ~= worker.stored then
    if is_alive and math.abs(ctx.now - worker.extended_at) >= EXTENDED_EVERY_MS then
      workers.extend(ctx, worker.id)
      own = packing.pack(OWN, worker.fence, worker.suspects, ctx.now)
    end
    call('HSET', worker.key, OWN_FIELD, own, unpack(writes))
  end
end

return workers
