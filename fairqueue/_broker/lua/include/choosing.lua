-- Which task of a queue starts next.
--@include allowance
--@include leases
--@include shedding
--@include upkeep

local function is_gate_open(q, gate)
  for _, r in ipairs(resources_of(gate)) do
    local may, again = may_enter(r, q.name)
    if not may then
      q.retry_at = earlier(q.retry_at, again)
      return false
    end
  end
  return true
end

-- The tenant whose turn it is, and for each open gate who may pass it: true for anyone.
-- A scarce gate is open only to the tenant that has had least of it, which then competes for the
-- worker slot like any other.
local function choose_tenant(q)
  local best, least = first(q.key .. ':rank:')
  local open, only = { [''] = true }, nil
  for gate, board in pairs(q.state.gates) do
    if board.live then
      local id, rank = first(q.key .. ':rank:' .. gate)
      board.live = id and true or nil
      if id and is_gate_open(q, gate) then
        local turn = is_scarce(gate) and first(q.key .. ':turn-rank:' .. gate)
        open[gate] = turn or true
        if turn then
          local state = load_tenant(q, turn).state
          id, rank = turn, max(state.used, q.state.clock) + state.reserved
        end
        if not best or rank <= least or id == best then
          best, least = id, earlier(rank, least)
          -- While others wait behind it at the gate, it must not spend its turn on other work.
          only = turn and call('ZCARD', q.key .. ':rank:' .. gate) > 1 and gate or nil
        end
      end
    end
  end
  return best, only and { [only] = true } or open, open
end

local function goes_before(name, lane, other_name, other)
  local priority, other_priority = sub(name, 1, 1), sub(other_name, 1, 1)
  if priority ~= other_priority then
    return priority < other_priority
  end
  return lane.due < other.due or lane.due == other.due and lane.seq < other.seq
end

local function choose_lane(t, open)
  local best
  for name, lane in pairs(t.state.lanes) do
    local passes = open[sub(name, 2)]
    if (passes == true or passes == t.id) and (not best or goes_before(name, lane, best, t.state.lanes[best])) then
      best = name
    end
  end
  return best
end

local function reason_to_drop(t, task)
  if is_overdue(t.q, task.due, task.deadline) then
    return 'expired'
  elseif take_revoke(task) then
    return 'revoked'
  end
end

-- Takes the tenant's next task, or else changes the tenant so that it is not chosen in vain again.
local function take_task(t, open)
  local state, limits = t.state, t.q.rules
  drop_expired_heads(t)
  state.capped = is_at_cap(t)
  local lane = budget > 0 and not state.capped and choose_lane(t, open)
  if not lane then
    return nil
  end
  if limits.target_wait then
    observe_wait(t, now - max(state.lanes[lane].due, state.since or 0))
  end
  local from_tail = limits.lifo and is_standing(t)
  local task = pop(t, lane, from_tail and 'RPOP' or 'LPOP')
  if not task then
    return nil
  end
  local reason = reason_to_drop(t, task)
  local allowance = not reason and task.deferred and not rules.dry_run and open_allowance(t.id)
  local wait = allowance and allowance_wait(allowance, task.cost) or 0
  if wait > 0 then
    push(t, lane, task, from_tail and 'RPUSH' or 'LPUSH')
    state.held_until = now + ceil(wait)
    state.since = state.held_until
    return nil
  end
  reason = reason or task.item and start_item(task.item)
  if reason then
    drop(t, lane, task, reason)
    return nil
  end
  if allowance then
    spend_allowance(allowance, task.cost)
    state.since = state.queued > 0 and state.since and now or nil
  end
  if limits.target_wait then
    observe_start(t)
  end
  return lane, task
end

-- Starts one task under this lease, and returns its parcel. Nothing if none can start, or if the
-- budget ran out first.
local function start_next(q, lease_id)
  while budget > 0 and not q.state.paused do
    local id, usable, open = choose_tenant(q)
    if not id then
      return nil
    end
    local t = load_tenant(q, id)
    -- An index can outlive the record only if Redis evicted that.
    for gate in pairs(open) do
      if not t.stored and not t.view.gates[gate] then
        call('ZREM', q.key .. ':rank:' .. gate, id)
        call('ZREM', q.key .. ':used:' .. gate, id)
        call('ZREM', q.key .. ':turn-rank:' .. gate, id)
        call('ZREM', q.key .. ':turn-used:' .. gate, id)
      end
    end
    local lane, task = take_task(t, usable)
    local parcel = lane and grant_lease(lease_id, t, lane, task)
    place(t)
    budget = budget - 3
    if parcel then
      -- The queue has had its turn at every open gate, whether or not it used it.
      for gate in pairs(open) do
        for _, r in ipairs(resources_of(gate)) do
          leave_line(r, q.name)
        end
      end
      return parcel
    end
  end
end
