-- Which tenant of a queue starts a task next.
--@include taking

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

local function leave_lines(q, gate)
  for _, r in ipairs(resources_of(gate)) do
    leave_line(r, q.name)
  end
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
      if not id then
        leave_lines(q, gate)
      elseif is_gate_open(q, gate) then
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

-- Starts one task under this lease, and returns its parcel. Nothing if none can start, or if the
-- budget ran out first.
local function start_next(q, lease_id)
  while budget > 0 and not q.state.paused do
    local id, usable, open = choose_tenant(q)
    if not id then
      return nil
    end
    local t = load_tenant(q, id)
    local lane, task = take_task(t, usable)
    local parcel = lane and grant_lease(lease_id, t, lane, task)
    local was = t.view
    place(t)
    budget = budget - 1
    for gate in pairs(open) do
      if parcel then
        leave_lines(q, gate) -- The queue has had its turn there, whether or not it used it.
      elseif not was.gates[gate] then
        unindex(t, gate)
      end
    end
    if parcel then
      return parcel
    end
  end
end
