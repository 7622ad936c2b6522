-- What time does to a queue: scheduled tasks fall due, held tenants wake, and heads expire.
--@include items
--@include billing

local function is_overdue(q, due, deadline)
  return deadline and deadline > 0 and now > deadline or q.rules.max_wait and now - due > q.rules.max_wait
end

local function drop_expired_heads(t)
  for name, lane in pairs(t.state.lanes) do
    while budget > 0 and t.state.lanes[name] and is_overdue(t.q, lane.due, lane.deadline) do
      local task = pop(t, name, 'LPOP')
      if task and is_overdue(t.q, task.due, task.deadline) then
        drop(t, name, task, 'expired')
      elseif task then
        push(t, name, task, 'LPUSH')
      end
    end
  end
end

-- Spends at most half of what is left of the budget, so that a fetch can still start work.
-- Returns true if more is due.
local function catch_up(q)
  local queue, reserve = q.state, budget / 2
  while queue.next_due and queue.next_due <= now and budget > reserve do
    local member
    member, queue.next_due = first(q.key .. ':scheduled')
    if member and queue.next_due <= now then
      local t, lane, task = unschedule(q, member)
      push(t, lane, task, 'RPUSH')
    end
  end
  while queue.next_timer and queue.next_timer <= now and budget > reserve do
    local id
    id, queue.next_timer = first(q.key .. ':timers')
    if id and queue.next_timer <= now then
      call('ZREM', q.key .. ':timers', id)
      local state = load_tenant(q, id).state
      state.held_until = nil
      if state.shed_until and state.shed_until <= now then
        state.shed, state.shed_until, state.above = nil, nil, nil
      end
    end
  end
  if queue.rebasing then
    continue_rebase(q)
  end
  place_all(q)
  return queue.rebasing or (earlier(queue.next_due, queue.next_timer) or math.huge) <= now
end
