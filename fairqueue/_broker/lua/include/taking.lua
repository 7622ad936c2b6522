-- Which of a tenant's tasks starts next, once it is that tenant's turn.
--@include deferral
--@include leases
--@include shedding
--@include upkeep

local function goes_before(name, lane, other_name, other)
  local priority, other_priority = sub(name, 1, 1), sub(other_name, 1, 1)
  if priority ~= other_priority then
    return priority < other_priority
  end
  return came_before(lane, other)
end

local function choose_lane(t, open)
  local best
  for name, lane in pairs(t.state.lanes) do
    local passes = open[sub(name, 2)]
    passes = passes == true or passes == t.id
    if passes and (not best or goes_before(name, lane, best, t.state.lanes[best])) then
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
  local wait = allowance and deferral_of(t, allowance, task.cost) or 0
  if wait > 0 then
    push(t, lane, task, from_tail and 'RPUSH' or 'LPUSH')
    state.held_until = now + wait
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
