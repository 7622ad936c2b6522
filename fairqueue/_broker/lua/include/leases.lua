-- Leases: a running task, from its start to its end. The worker names each lease, and nothing
-- but that name can renew or end it.
--   lease  started billed_us reserved in_flight again parcel
-- `again` is 1 if the task may run again after its worker is lost. The parcel's payload is in a
-- field of its own, the lease's name and a space, so that a renewal or a finish never copies it.
--@include billing
--@include lanes

local LEASES, LEASE_TIMES = P .. 'leases', P .. 'lease-times'
local BUCKETS_MS = { 5, 25, 100, 250, 1000, 2500, 10000, 30000, 60000, 300000, 1800000 }

local function observe(q, histogram, ms)
  local bucket = 1
  while BUCKETS_MS[bucket] and ms > BUCKETS_MS[bucket] do
    bucket = bucket + 1
  end
  count(q, histogram .. ':' .. (BUCKETS_MS[bucket] or 'inf'))
  count(q, histogram .. '_ms', floor(ms + 0.5))
end

local function is_at_cap(t)
  local most = settings_of(t.id).max_running
  return most and t.state.running >= most or nil
end

local function note_lease(t)
  t.state.capped, t.state.leased_until = is_at_cap(t), max(t.state.leased_until or 0, now + rules.lease)
end

local function grant_lease(id, t, lane, task)
  local q, gate, reserved, in_flight = t.q, sub(lane, 2), 0, 0
  t.state.used = max(t.state.used, q.state.clock)
  if q.rules.by_cost then
    bill(t, gate, weighted(t, max(task.cost, 0.001) * 1000000), 0)
  else
    reserved = weighted(t, estimate_of(t))
    bill(t, gate, 0, reserved)
  end
  if gate ~= '' then
    for _, r in ipairs(resources_of(gate)) do
      acquire(r, id, rules.lease)
      in_flight = in_flight > 0 and in_flight or r.in_use
    end
  end
  adjust(t, 'running', 1)
  note_lease(t)
  q.state.started_at = now
  observe(q, 'wait', now - task.due)
  local again = rules.acks_late ~= (rules.has_ack_exceptions and rule('a:' .. task.name))
  local parcel = parcel_of(t, lane, task)
  local head_size = #parcel - #task.entry + task.rest + #task.id + #task.name + 1
  local terms = format('%d 0 %d %d %d ', now, reserved, in_flight, again and 1 or 0)
  call('HSET', LEASES, id, terms .. sub(parcel, 1, head_size), id .. ' ', sub(parcel, head_size + 1))
  call('ZADD', LEASE_TIMES, int(now + rules.lease), id)
  return parcel
end

local function load_lease(id)
  local stored = call('HGET', LEASES, id)
  if not stored then
    return nil
  end
  local started, billed, reserved, in_flight, again, at = match(stored, '^(%d+) (%d+) (%d+) (%d+) (%d) ()')
  local parcel = sub(stored, at)
  local queue, tenant, lane, task = open_parcel(parcel)
  return {
    id = id, started = tonumber(started), billed_us = tonumber(billed), reserved = tonumber(reserved),
    in_flight = tonumber(in_flight), again = again == '1', parcel = parcel,
    t = load_tenant(load_queue(queue), tenant), lane = lane, gate = sub(lane, 2), task = task,
  }
end

local function save_lease(lease)
  call('HSET', LEASES, lease.id, format('%d %d %d %d %d ', lease.started, lease.billed_us,
    lease.reserved, lease.in_flight, lease.again and 1 or 0) .. lease.parcel)
end

local function bill_until(lease, took_us, reserved)
  local t, owed_us = lease.t, max(0, took_us - lease.billed_us)
  lease.billed_us = lease.billed_us + owed_us
  bill(t, lease.gate, t.q.rules.by_cost and 0 or weighted(t, owed_us), reserved)
  count(t.q, 'busy_ms', floor(owed_us / 1000 + 0.5))
  if owed_us >= 500 then
    count_recent(t.q, 'busy', t.id, floor(owed_us / 1000 + 0.5))
  end
end

local function renew_lease(lease, took_us)
  local t = lease.t
  bill_until(lease, took_us, 0)
  t.state.estimate = max(estimate_of(t), took_us)
  note_lease(t)
  save_lease(lease)
  call('ZADD', LEASE_TIMES, int(now + rules.lease), lease.id)
  for _, r in ipairs(resources_of(lease.gate)) do
    r.in_use = r.in_use + call('ZADD', r.key .. ':holders', int(now + rules.lease), lease.id)
  end
end
