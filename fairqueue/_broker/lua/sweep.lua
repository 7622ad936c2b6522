-- A worker's regular round: it shows that it is alive, reaps lapsed leases of any queue, and does
-- for its own queues what no fetch would do while every slot is busy.
-- Arguments: the worker's card (JSON), the card that this replaces or '', how long the card
-- lasts, and then its queues.
-- Returns {milliseconds until the next round is needed (-1: no sooner than usual),
--          the queues that have tasks to report, {age, tenant} of each queue's oldest task}.
--@include endings
--@include outage
--@include repair
--@include upkeep

local WORKERS = P .. 'workers'
call('ZREMRANGEBYSCORE', WORKERS, '-inf', int(now)) -- The first write cannot grow memory.
local card, old_card = take(), take()
if old_card ~= '' then
  call('ZREM', WORKERS, old_card)
end
call('ZADD', WORKERS, int(now + take_number()), card)
look_for_recorder()

local has_all_times = repair_shared()
local reaps, again = may_reap(), nil
while reaps and budget > 0 do
  local id
  id, again = first(LEASE_TIMES)
  if not id or again > now then
    break
  end
  local lease = load_lease(id)
  budget = budget - 4
  if lease then
    end_lease(lease, 'lapsed', 0, '')
  else
    call('ZREM', LEASE_TIMES, id)
  end
end

local has_reaped = reaps and budget > 0 and has_all_times

-- `fq.slot` callers have no lease but their place among the holders.
for _, name in ipairs(reaps and rules.resources or {}) do
  for _, holder in ipairs(due_members(P .. 'r:' .. name .. ':holders', now, 20)) do
    release(load_resource(name), holder, { outcome = 'lapsed' })
  end
end

local batch, batch_due = first(BATCHES)
if batch and batch_due <= now and not load_batch(batch) then
  forget_batch(batch)
end
again = earlier(again, batch_due)

local function expire_heads(q, key, by)
  for _, id in ipairs(budget > 0 and due_members(key, by, 16) or {}) do
    if budget > 0 then
      local t = load_tenant(q, id)
      drop_expired_heads(t)
      place(t)
    end
    again = now
  end
end

local oldest = {}
for name in take do
  local q = load_queue(name)
  local queue, tenant, since = q.state, nil, nil
  local is_counted = queue.queued + queue.scheduled + queue.running > 0
  if is_counted or call('EXISTS', q.key .. ':tenants', q.key .. ':scheduled') > 0 then
    again = catch_up(q) and now or again
    again = repair(q, has_reaped) and now or again
    expire_heads(q, q.key .. ':expiry', now - 1)
    if q.rules.max_wait then
      expire_heads(q, q.key .. ':oldest', now - q.rules.max_wait - 1)
    end
    advance_clock(q)
    forget_debtors(q, 20)
    again = (queue.rebasing or queue.least_debt and queue.least_debt <= queue.clock) and now or again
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
