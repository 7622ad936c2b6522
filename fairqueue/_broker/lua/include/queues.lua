-- A queue's state and counters, read once in a script and written once at its end.
--@include rules

local RECENT_MS = 360000
local open_queues = {}

local function load_queue(name)
  local q = open_queues[name]
  if not q then
    local key = P .. 'q:' .. name
    local stored = call('GET', key)
    local state = stored and decode(stored) or {
      queued = 0, scheduled = 0, running = 0, held = 0, bytes = 0, waiting_tenants = 0,
      seq = 0, epoch = 0, clock = 0, lifted = 0, gates = {},
      next_due = select(2, first(key .. ':scheduled')), next_timer = select(2, first(key .. ':timers')),
      least_debt = select(2, first(key .. ':debtors')),
    }
    q = {
      name = name, key = key, stored = stored, state = state, tenants = {}, counts = {}, recent = {},
      rules = rules.has_queues and rule('q:' .. name) or rules.queue,
    }
    open_queues[name] = q
  end
  return q
end

local function count(q, counter, by)
  q.counts[counter] = (q.counts[counter] or 0) + (by or 1)
end

-- Adds to a tenant's figure for this minute: 'served', 'busy' (milliseconds) or 'refused'.
local function count_recent(q, figure, tenant, by)
  local key = q.key .. ':' .. figure .. ':' .. int(now / 60000)
  call('ZINCRBY', key, int(by), tenant)
  q.recent[key] = (q.recent[key] or 0) + by
end

local function count_refusals(q, tenant, reason, by)
  count(q, 'refused:' .. reason, by)
  count_recent(q, 'refused', tenant, by)
end

-- One idle worker of the queue takes the token, and passes it on if it leaves work behind.
local function wake(queue_name)
  call('ZADD', P .. 'q:' .. queue_name .. ':wake', 0, 'work')
end

local function save_queue(q)
  -- A queue that a worker only looked at is not made: it may be a stock list, or one per worker.
  if not (q.stored or next(q.counts) or next(q.tenants) or q.state.paused) then
    return
  end
  local packed = encode(q.state)
  if packed ~= q.stored then
    call('SET', q.key, packed)
    if not q.stored then
      call('SADD', P .. 'queues', q.name)
    end
  end
  for counter, by in pairs(q.counts) do
    if by > 0 then
      call('HINCRBY', q.key .. ':counts', counter, int(by))
    end
  end
  -- The member '*', which no tenant can be, is the whole queue.
  for key, by in pairs(q.recent) do
    if tonumber(call('ZINCRBY', key, int(by), '*')) == by then
      expire_in(key, RECENT_MS)
    end
  end
  if q.wakes then
    wake(q.name)
  end
end
