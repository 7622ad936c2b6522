-- The ways in which a lease ends.
--@include batches
--@include dead_list
--@include leases
--@include releases

-- Puts the task back, and returns true, unless it has ended for good.
local function put_back(lease, outcome, detail)
  local t, task = lease.t, lease.task
  if outcome == 'lost' or outcome == 'requeued' or outcome == 'interrupted' then
    task.redelivered = true
  end
  if outcome == 'lost' then
    task.tries = task.tries + 1
    repack(task)
    if task.tries >= rules.max_deliveries then
      bury(lease, 'dead')
      return false
    end
    count(t.q, 'redelivered')
    push_in_order(t, lease.lane, task)
  elseif outcome == 'pushback' and lease.gate == '' or outcome == 'requeued' then
    task.due = now + (tonumber(detail) or 0)
    store(t, lease.lane, task)
  elseif outcome == 'resources_changed' then
    task.deferred = false
    store(t, sub(lease.lane, 1, 1) .. detail, task)
  else
    repack(task)
    push_in_order(t, lease.lane, task)
  end
  return true
end

local RETURNS = {
  lost = true, pushback = true, requeued = true, unstarted = true,
  resources_changed = true, interrupted = true,
}

-- Outcomes that finish the task: succeeded, failed, timed_out, retried, ignored, revoked, expired.
-- Those in RETURNS put it back. 'undecodable' buries it. 'lapsed' is 'lost' if it may run again.
local function end_lease(lease, outcome, took_us, detail)
  local t, q, task = lease.t, lease.t.q, lease.task
  if RETURNS[outcome] or outcome == 'lapsed' or outcome == 'undecodable' then
    task.entry = task.entry .. (call('HGET', LEASES, lease.id .. ' ') or '')
    spend_on(task.entry)
  end
  call('HDEL', LEASES, lease.id, lease.id .. ' ')
  call('ZREM', LEASE_TIMES, lease.id)
  adjust(t, 'running', -1)
  bill_until(lease, took_us, -lease.reserved)
  t.state.capped = is_at_cap(t)
  if took_us > 0 then
    revise_estimate(t.state, took_us)
    revise_estimate(q.state, took_us)
    observe(q, 'run', took_us / 1000)
    if meta[4] then
      record(t, task, took_us)
    end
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
  elseif outcome == 'undecodable' then
    bury(lease, outcome)
  elseif outcome == 'revoked' or outcome == 'expired' then
    count(q, outcome)
  else
    count(q, 'finished:' .. outcome)
    count_recent(q, 'served', t.id, 1)
    if outcome == 'lapsed' then
      report(q, outcome, parcel_of(t, lease.lane, task))
    end
  end
  if task.item then
    release_item(task.item, outcome == 'timed_out' and 't' or 'f!' .. outcome)
  end
end
