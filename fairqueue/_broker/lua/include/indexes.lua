-- The sorted sets that index the tenants of a queue.
-- Every index is a function of a tenant's record: code changes the record, and `place` writes the
-- difference. So nothing that cannot start is ever in a set that a fetch reads.
--@include queues

local NOWHERE = { gates = {}, held = 0, waiting = 0 }

local function view_of(state)
  local view = { gates = {}, held = 0, used = state.used, rank = state.used + state.reserved }
  local is_held = state.paused or state.held_until
  for name, lane in pairs(state.lanes) do
    if not (is_held or state.capped) then
      local gate = sub(name, 2)
      local turn = state.turns and state.turns[gate]
      view.gates[gate] = turn and { turn.used, turn.used + turn.reserved } or true
    end
    view.oldest = earlier(view.oldest, lane.due)
    view.expiry = earlier(view.expiry, lane.deadline)
  end
  -- Time spent behind the tenant's own rate is not lateness, so its age starts at `since`.
  view.oldest = not state.paused and view.oldest and max(view.oldest, state.since or 0) or nil
  view.held = is_held and state.queued or 0
  view.waiting = state.queued > 0 and 1 or 0
  -- A shed tenant is remembered until its level has lapsed, or an empty moment would let a flood in.
  local is_idle = state.queued + state.scheduled + state.running == 0
  view.timer, view.shed = state.held_until or is_idle and state.shed_until or nil, state.shed
  view.debt = is_idle and not state.shed_until and state.used or nil
  return view
end

local function index(t, name, old, new)
  if new == old then
    return
  elseif new then
    call('ZADD', t.q.key .. name, int(new), t.id)
  else
    call('ZREM', t.q.key .. name, t.id)
  end
end

local function index_gate(t, gate, old, new)
  local was, is = old.gates[gate], new.gates[gate]
  index(t, ':used:' .. gate, was and old.used, is and new.used)
  index(t, ':rank:' .. gate, was and old.rank, is and new.rank)
  if gate ~= '' then
    index(t, ':turn-used:' .. gate, was and was[1], is and is[1])
    index(t, ':turn-rank:' .. gate, was and was[2], is and is[2])
  end
end

-- For an index that names a tenant whose record Redis has evicted.
local function unindex(t, gate)
  for _, name in ipairs(t.view.gates[gate] and {} or { ':rank:', ':used:', ':turn-rank:', ':turn-used:' }) do
    call('ZREM', t.q.key .. name .. gate, t.id)
  end
end

-- An account that becomes runnable is lifted to its clock, so idleness earns no credit. Each
-- lands a microsecond after the last, which serves newcomers in the order that they came.
local function lift(account, board)
  if account.used <= max(board.clock, board.lifted) then
    board.lifted = max(board.clock, board.lifted + 1)
    account.used = board.lifted
  end
end

local function enter_gates(t)
  local state, queue = t.state, t.q.state
  if state.paused or state.held_until or state.capped then
    return
  end
  local was_runnable = next(t.view.gates)
  for name in pairs(state.lanes) do
    local gate = sub(name, 2)
    if not t.view.gates[gate] then
      t.q.wakes = true
      if not was_runnable then
        lift(state, queue)
        was_runnable = true
      end
      if gate ~= '' then
        queue.gates[gate] = queue.gates[gate] or { clock = 0, lifted = 0 }
        queue.gates[gate].live = true
        state.turns = state.turns or {}
        state.turns[gate] = state.turns[gate] or { used = 0, reserved = 0 }
        lift(state.turns[gate], queue.gates[gate])
      end
    end
  end
end

local function place(t)
  enter_gates(t)
  local queue, old, new = t.q.state, t.view, view_of(t.state)
  if new.debt and new.debt <= max(queue.clock, queue.lifted) then
    new = NOWHERE
  end
  for gate in pairs(new.gates) do
    index_gate(t, gate, old, new)
  end
  for gate in pairs(old.gates) do
    if not new.gates[gate] then
      index_gate(t, gate, old, new)
    end
  end
  index(t, ':oldest', old.oldest, new.oldest)
  index(t, ':expiry', old.expiry, new.expiry)
  index(t, ':timers', old.timer, new.timer)
  index(t, ':shed', old.shed, new.shed)
  index(t, ':debtors', old.debt, new.debt)
  queue.next_timer = earlier(queue.next_timer, new.timer)
  queue.least_debt = earlier(queue.least_debt, new.debt)
  queue.held = max(0, queue.held + new.held - old.held)
  queue.waiting_tenants = max(0, queue.waiting_tenants + new.waiting - old.waiting)
  t.view = new
end
