-- A worker's regular round: it shows that it is alive, reaps lapsed leases of any queue, and does
-- for its own queues what no fetch would do while every slot is busy.
-- Arguments: the worker's card (JSON), the card that this replaces or '', how long the card
-- lasts, and then its queues.
-- Returns {milliseconds until the next round is needed (-1: no sooner than usual),
--          the queues that have tasks to report, {age, tenant} of each queue's oldest task}.
--@include leases
--@include outage
--@include upkeep

local WORKERS = P .. 'workers'
call('ZREMRANGEBYSCORE', WORKERS, '-inf', int(now)) -- The first write cannot grow memory.
local card, old_card = take(), take()
if old_card ~= '' then
  call('ZREM', WORKERS, old_card)
end
call('ZADD', WORKERS, int(now + take_number()), card)

local reaps, again = may_reap(), nil
while reaps and budget > 0 do
  local id
  id, again = first(LEASE_TIMES)
  if not id or again > now then
    break
  end
  local lease = load_lease(id)
  budget = budget - 6
  if lease then
    end_lease(lease, 'lapsed', 0, '')
  else
    call('ZREM', LEASE_TIMES, id)
  end
end

-- `fq.slot` callers have no lease but their place among the holders.
for _, name in ipairs(reaps and rules.resources or {}) do
  for _, holder in ipairs(due_members(P .. 'r:' .. name .. ':holders', now, 20)) do
    release(load_resource(name), holder, { outcome = 'lapsed' })
  end
end

local batch, batch_due = first(BATCHES)
if batch and batch_due <= now and not load_batch(batch) then
  call('ZREM', BATCHES, batch)
end
again = earlier(again, batch_due)

local function expire_heads(q, key, by)
  for _, id in ipairs(budget > 0 and due_members(key, by, 16) or {}) do
    local t = load_within_budget(q, id)
    drop_expired_heads(t)
    if not t.stored then
      call('ZREM', key, id)
    end
    place(t)
    again = now
  end
end

-- Redis may have evicted an index or a lease. Each round rebuilds a few tenants from their records.
local function repair(q)
  local page = call('HSCAN', q.key .. ':tenants', q.state.repaired or '0', 'COUNT', 4)
  q.state.repaired = page[1] ~= '0' and page[1] or nil
  for i = 1, min(#page[2], 64), 2 do
    local t = load_tenant(q, page[2][i])
    local state = t.state
    -- Every lapsed lease has been reaped by now, so these tasks have none.
    if reaps and budget > 0 and state.running > 0 and now > state.leased_until then
      adjust(t, 'running', -state.running)
      state.reserved, state.capped = 0, nil
    end
    place(t)
    local gates = {}
    for gate in pairs(t.view.gates) do
      gates[gate] = gate == '' or {}
      if gate ~= '' then
        q.state.gates[gate] = q.state.gates[gate] or { clock = 0, lifted = 0 }
        q.state.gates[gate].live = true
      end
    end
    t.view = { gates = gates, held = t.view.held, waiting = t.view.waiting }
    place(t)
    q.wakes = q.wakes or next(gates)
  end
end

local oldest = {}
for name in take do
  local q = load_queue(name)
  local queue, tenant, since = q.state, nil, nil
  if call('EXISTS', q.key .. ':tenants', q.key .. ':scheduled') > 0 then
    again = catch_up(q) and now or again
    expire_heads(q, q.key .. ':expiry', now - 1)
    if q.rules.max_wait then
      expire_heads(q, q.key .. ':oldest', now - q.rules.max_wait - 1)
    end
    repair(q)
    forget_debtors(q, 20)
    again = queue.least_debt and queue.least_debt <= queue.clock and now or again
    tenant, since = first(q.key .. ':oldest')
    -- A wake-up is lost if the worker that took it died or froze.
    q.wakes = not queue.paused and (q.wakes or tenant and since <= now)
  end
  oldest[#oldest + 1] = { since and not queue.paused and max(0, now - since) or 0, tenant or '' }
end

again = (save_batches() or budget <= 0) and now or again
save_resources()
save_all()
return { again and max(0, again - now) or -1, call('SMEMBERS', P .. 'reporting'), oldest }
