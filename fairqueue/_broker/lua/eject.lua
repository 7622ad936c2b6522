-- Moves waiting tasks that the caller has read to the stock Celery lists.
-- Arguments: queue, then any number of: place, stored text, the list's key, the stock message.
-- A place is 'scheduled', or 'tenant lane' for the head of that lane.
-- Returns how many it moved. It skips a task that has started or moved since it was read.
--@include batches

write_even_if_full()
local q, moved = load_queue(take()), 0
for where in take do
  local stored, list, message = take(), take(), take()
  local tenant, lane = match(where, '^(%S+) (%S+)$')
  local t, task
  if tenant then
    t = load_tenant(q, tenant)
    task = t.state.lanes[lane] and call('LINDEX', lane_key(t, lane), 0) == stored and pop(t, lane, 'LPOP')
  elseif call('ZSCORE', q.key .. ':scheduled', stored) then
    t, lane, task = unschedule(q, stored)
  end
  if task and take_revoke(task) then
    drop(t, lane, task, 'revoked')
  elseif task then
    call('LPUSH', list, message)
    count(q, 'ejected')
    moved = moved + 1
    if task.item then
      release_item(task.item, 'n')
    end
  end
end
q.state.next_due = select(2, first(q.key .. ':scheduled'))
save_batches()
save_all()
return moved
