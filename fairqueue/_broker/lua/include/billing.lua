-- Start-time fair queuing, billed afterwards.
--
-- A tenant has `used` (microseconds run, over its weight) and `reserved` (the same for the
-- estimate of each task that it has running). The runnable tenant with the least sum goes next.
-- So of two tenants that stay runnable, neither's `used` comes to lead the other's by more than
--   slots x longest task / the lesser weight
-- however long the run: when one last started a task, it led by at most the other's reservations,
-- and it can since have been billed only for the slots that it then held. An estimate counts as a
-- task here, and is a second until the queue has finished one. A debt that a tenant brings along
-- is a lead that only shrinks.
--
-- The queue's clock follows the least `used` among runnable tenants, and never falls.
-- Reservations stay out of it: one long task would otherwise push it, and with it every newcomer,
-- far ahead of a flood of short tasks.
--
-- A scarce resource has a clock and accounts (`turns`) of its own, billed for its time alone.
--@include offers
--@include tenants

-- Clocks are rebased here, and debt is capped, so every figure keeps to 14 digits.
local REBASE_AT, MAX_DEBT = 2 ^ 44, 2 ^ 45
local FIRST_ESTIMATE_US, SCARCE_MS = 1000000, 10000

local function weighted(t, us)
  return min(MAX_DEBT, ceil(us / settings_of(t.id).weight))
end

local function charge(account, board, used, reserved)
  account.used = min(account.used + used, board.clock + MAX_DEBT)
  account.reserved = max(0, min(MAX_DEBT, account.reserved + reserved))
end

local function bill(t, gate, used, reserved)
  local state, queue = t.state, t.q.state
  charge(state, queue, used, reserved)
  if state.turns and state.turns[gate] and queue.gates[gate] then
    charge(state.turns[gate], queue.gates[gate], used, reserved)
  end
end

-- A decaying maximum: if it leant low, a tenant with long tasks would take every slot before its
-- first bill arrived.
local function revise_estimate(state, took_us)
  state.estimate = max(took_us, floor(((state.estimate or took_us) * 3 + took_us) / 4))
end

local function estimate_of(t)
  return t.state.estimate or t.q.state.estimate or FIRST_ESTIMATE_US
end

local function is_scarce(gate)
  for _, r in ipairs(resources_of(gate)) do
    if r.state.full_at and now - r.state.full_at < SCARCE_MS or room_in(r) < 1 then
      return true
    end
  end
  return false
end

local function most_used(q)
  local most = q.state.least_debt and last_score(q.key .. ':debtors') or 0
  for _, t in pairs(q.tenants) do
    most = max(most, t.state.used)
  end
  return most
end

-- The tenants that the script changed must have been placed.
local function advance_clock(q)
  local queue = q.state
  if queue.rebasing then
    return
  end
  local _, least = first(q.key .. ':used:')
  local highest = 0
  for gate, board in pairs(queue.gates) do
    if board.live then
      local _, turn = first(q.key .. ':turn-used:' .. gate)
      board.clock = max(board.clock, turn or 0)
      -- Tenants that a resource holds back are not runnable, and must not hold the clock back.
      if not is_scarce(gate) then
        least = earlier(least, select(2, first(q.key .. ':used:' .. gate)))
      end
    end
    highest = max(highest, board.clock)
  end
  -- With nobody runnable there is nobody to repay, so the clock passes every debt.
  queue.clock = max(queue.clock, least or most_used(q))
  if max(highest, queue.clock) >= REBASE_AT then
    queue.epoch, queue.rebasing = queue.epoch + 1, '0'
    queue.shift, queue.clock, queue.lifted = queue.clock, 0, 0
    for _, board in pairs(queue.gates) do
      board.shift, board.clock, board.lifted = board.clock, 0, 0
    end
    for _, t in pairs(q.tenants) do
      shift_to_epoch(t.state, queue)
    end
    q.wakes = true
  end
end

-- Loading a tenant moves it to the new epoch, so a rebase is one pass over them, in steps.
local function continue_rebase(q)
  local page = call('HSCAN', q.key .. ':tenants', q.state.rebasing, 'COUNT', 24)
  for i = 1, #page[2], 2 do
    place(load_tenant(q, page[2][i]))
  end
  q.state.rebasing = page[1] ~= '0' and page[1] or nil
end

local function forget_debtors(q, most)
  local queue, key = q.state, q.key .. ':debtors'
  if queue.least_debt and queue.least_debt <= queue.clock then
    for _, id in ipairs(due_members(key, queue.clock, most)) do
      call('ZREM', key, id)
      place(load_tenant(q, id))
    end
    queue.least_debt = select(2, first(key))
  end
end
