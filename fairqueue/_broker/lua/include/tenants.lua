-- A tenant's record in one queue, read once in a script and written once at its end.
--@include indexes

local function shift_to_epoch(state, queue)
  state.epoch, state.used = queue.epoch, max(0, state.used - (queue.shift or 0))
  for gate, turn in pairs(state.turns or {}) do
    turn.used = max(0, turn.used - (queue.gates[gate] and queue.gates[gate].shift or 0))
  end
end

local function load_tenant(q, id)
  local t = q.tenants[id]
  if t then
    return t
  end
  local stored = call('HGET', q.key .. ':tenants', id)
  budget = budget - 3
  t = { q = q, id = id, stored = stored, view = NOWHERE }
  if stored then
    t.state = decode(stored)
    t.view = view_of(t.state)
    if t.state.epoch ~= q.state.epoch then
      shift_to_epoch(t.state, q.state)
    end
  else
    t.state = {
      queued = 0, scheduled = 0, running = 0, bytes = 0, used = 0, reserved = 0, lanes = {},
      epoch = q.state.epoch, paused = settings_of(id).paused,
    }
  end
  q.tenants[id] = t
  return t
end

-- Moves a count of the tenant and of its queue together. The floor matters only after Redis has
-- evicted one of the two.
local function adjust(t, figure, by)
  t.state[figure] = max(0, t.state[figure] + by)
  t.q.state[figure] = max(0, t.q.state[figure] + by)
end

local function place_all(q)
  for _, t in pairs(q.tenants) do
    place(t)
  end
end

-- Writes every record that the script changed, and forgets tenants with no work and no debt.
local function save_all()
  for _, q in pairs(open_queues) do
    for id, t in pairs(q.tenants) do
      place(t)
      local packed = t.view ~= NOWHERE and encode(t.state)
      if packed and packed ~= t.stored then
        call('HSET', q.key .. ':tenants', id, packed)
      elseif t.stored and not packed then
        call('HDEL', q.key .. ':tenants', id)
      end
    end
    save_queue(q)
  end
end
