-- Mends what Redis evicted, a little in each round, so that a missing key never stops the
-- scheduler. Tasks that were in an evicted key are lost, and counted as 'evicted'.
--@include items
--@include leases

-- Returns true if every lease has its time.
local function repair_shared()
  if not meta[1] then
    call('HSET', META, 'layout', LAYOUT)
  end
  if not meta[2] and call('EXISTS', P .. 'overrides') == 1 then
    call('HSET', META, 'overrides', 1)
  end
  if not meta[3] and call('EXISTS', P .. 'revoked') == 1 then
    call('HSET', META, 'revokes', 1)
  end
  if call('HLEN', LEASES) <= 2 * call('ZCARD', LEASE_TIMES) then
    return true
  end
  local page = call('HSCAN', LEASES, call('HGET', META, 'repaired') or '0', 'COUNT', 40)
  call('HSET', META, 'repaired', page[1])
  for i = 1, #page[2], 2 do
    call('ZADD', LEASE_TIMES, 'NX', int(now + rules.lease), match(page[2][i], '^%S+'))
  end
end

local function write_off_lost(t, figure)
  count(t.q, 'evicted', t.state[figure])
  adjust(t, figure, -t.state[figure])
end

-- Rebuilds a tenant's indexes from its record. Returns true if a fetch could not have found it.
local function repair_tenant(t, has_reaped, has_schedule)
  local q, state, gates, was_lost = t.q, t.state, {}, false
  -- Every lapsed lease has been reaped by now, so these tasks have none.
  if has_reaped and state.running > 0 and now > state.leased_until then
    write_off_lost(t, 'running')
    state.reserved, state.capped = 0, nil
  end
  if state.scheduled > 0 and not has_schedule then
    write_off_lost(t, 'scheduled')
  end
  place(t)
  for gate in pairs(t.view.gates) do
    gates[gate] = gate == '' or {}
    was_lost = was_lost or not call('ZSCORE', q.key .. ':rank:' .. gate, t.id)
    if gate ~= '' then
      q.state.gates[gate] = q.state.gates[gate] or { clock = 0, lifted = 0 }
      q.state.gates[gate].live = true
    end
  end
  t.view = { gates = gates, held = t.view.held, waiting = t.view.waiting }
  place(t)
  q.wakes = q.wakes or next(gates)
  return was_lost
end

-- Drops the head of an index if its tenant's record does not put it there. Returns true if so.
local function prune(q, name, figure)
  local id, score = first(q.key .. name)
  local view = id and load_tenant(q, id).view
  if id and (view[figure] ~= score or figure == 'used' and not view.gates['']) then
    index(q.tenants[id], name, score, (figure ~= 'used' or view.gates['']) and view[figure])
    return true
  end
end

-- Returns true if it found damage, of which there may be more.
local function repair(q, has_reaped)
  local queue, tenants = q.state, q.key .. ':tenants'
  local has_schedule = call('EXISTS', q.key .. ':scheduled', BATCHES) > 0
  -- With no record left, whatever the queue still counts is lost.
  if not (has_schedule or next(q.tenants)) and call('EXISTS', tenants) == 0 then
    count(q, 'evicted', queue.queued + queue.scheduled)
    queue.queued, queue.scheduled, queue.running = 0, 0, 0
    queue.held, queue.bytes, queue.waiting_tenants = 0, 0, 0
  end
  call('SADD', P .. 'queues', q.name)
  local is_damaged = prune(q, ':used:', 'used')
  is_damaged = prune(q, ':oldest', 'oldest') or is_damaged
  is_damaged = prune(q, ':expiry', 'expiry') or is_damaged
  local page = call('HSCAN', tenants, queue.repaired or '0', 'COUNT', 4)
  queue.repaired = page[1] ~= '0' and page[1] or nil
  for i = 1, min(#page[2], 64), 2 do
    is_damaged = repair_tenant(load_tenant(q, page[2][i]), has_reaped, has_schedule) or is_damaged
  end
  return is_damaged
end
