-- Leases: a running task, from its start to its end. The worker names each lease, and nothing
-- but that name can renew or end it.
--   lease  started billed_us reserved in_flight again parcel
-- `again` is 1 if the task may run again after its worker is lost.
--@include batches
--@include billing

local LEASES, LEASE_TIMES, DEAD, DEAD_TIMES = P .. 'leases', P .. 'lease-times', P .. 'dead', P .. 'dead-times'
local MAX_DEAD, MAX_DEAD_BYTES = 10000, 256 * 2 ^ 20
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
  observe(q, 'wait', now - task.due)
  local again = rules.acks_late ~= (rules.has_ack_exceptions and rule('a:' .. task.name))
  local parcel = parcel_of(t, lane, task)
  call('HSET', LEASES, id, format('%d 0 %d %d %d ', now, reserved, in_flight, again and 1 or 0) .. parcel)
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
  call('HSET', LEASES, lease.id, format('%d %d %d %d %d ', lease.started, lease.billed_us,
    lease.reserved, lease.in_flight, lease.again and 1 or 0) .. lease.parcel)
  call('ZADD', LEASE_TIMES, int(now + rules.lease), lease.id)
  for _, r in ipairs(resources_of(lease.gate)) do
    r.in_use = r.in_use + call('ZADD', r.key .. ':holders', int(now + rules.lease), lease.id)
  end
  spend_on(lease.parcel)
end

local function remove_dead(id)
  call('HINCRBY', META, 'dead_bytes', int(-#(call('HGET', DEAD, id) or '')))
  call('HDEL', DEAD, id)
  call('ZREM', DEAD_TIMES, id)
end

--   dead  time reason parcel
local function bury(lease, reason)
  local id = lease.task.id ~= '-' and lease.task.id or lease.id
  local record = now .. ' ' .. reason .. ' ' .. parcel_of(lease.t, lease.lane, lease.task)
  remove_dead(id)
  call('HSET', DEAD, id, record)
  call('ZADD', DEAD_TIMES, int(now), id)
  local is_too_large = call('HINCRBY', META, 'dead_bytes', #record) > MAX_DEAD_BYTES
  for _ = 1, is_too_large and 4 or 1 do
    local size = call('ZCARD', DEAD_TIMES)
    if size > (is_too_large and 1 or MAX_DEAD) then
      remove_dead((first(DEAD_TIMES)))
    end
  end
  count(lease.t.q, 'dead')
  report(lease.t.q.name, reason, parcel_of(lease.t, lease.lane, lease.task))
end

-- Puts the task back, and returns true, unless it has ended for good.
local function put_back(lease, outcome, detail)
  local t, task = lease.t, lease.task
  if outcome == 'lost' then
    task.tries = task.tries + 1
    repack(task)
    if task.tries >= rules.max_deliveries then
      bury(lease, 'dead')
      return false
    end
    count(t.q, 'redelivered')
    push(t, lease.lane, task, 'LPUSH')
  elseif outcome == 'pushback' and lease.gate == '' or outcome == 'requeued' then
    task.due = now + (tonumber(detail) or 0)
    store(t, lease.lane, task)
  elseif outcome == 'regated' then
    task.deferred = false
    store(t, sub(lease.lane, 1, 1) .. detail, task)
  else
    push(t, lease.lane, task, 'LPUSH')
  end
  return true
end

local RETURNS = { lost = true, pushback = true, requeued = true, regated = true, unstarted = true }

-- Outcomes that finish the task: succeeded, failed, timed_out, retried, ignored, revoked, expired.
-- Those in RETURNS put it back. 'undecodable' buries it. 'lapsed' is 'lost' if it may run again.
local function end_lease(lease, outcome, took_us, detail)
  local t, q, task = lease.t, lease.t.q, lease.task
  call('HDEL', LEASES, lease.id)
  call('ZREM', LEASE_TIMES, lease.id)
  adjust(t, 'running', -1)
  bill_until(lease, took_us, -lease.reserved)
  t.state.capped = is_at_cap(t)
  if took_us > 0 then
    revise_estimate(t.state, took_us)
    revise_estimate(q.state, took_us)
    observe(q, 'run', took_us / 1000)
  end
  if lease.gate ~= '' then
    for _, r in ipairs(resources_of(lease.gate)) do
      release(r, lease.id, { outcome = outcome, started = lease.started, took_us = took_us,
        in_flight = lease.in_flight, pause = tonumber(detail) })
    end
  end
  outcome = outcome == 'lapsed' and lease.again and 'lost' or outcome
  if RETURNS[outcome] then
    if put_back(lease, outcome, detail) then
      return
    end
    q.has_reports = true
  elseif outcome == 'undecodable' then
    bury(lease, outcome)
    q.has_reports = true
  elseif outcome == 'revoked' or outcome == 'expired' then
    count(q, outcome)
  else
    count(q, 'finished:' .. outcome)
    count_recent(q, 'served', t.id, 1)
    if outcome == 'lapsed' then
      report(q.name, outcome, lease.parcel)
      q.has_reports = true
    end
  end
  if task.item then
    release_item(task.item, outcome == 'timed_out' and 't' or 'f!' .. outcome)
  end
end
