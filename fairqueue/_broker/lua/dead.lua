-- Takes a task off the dead list. Arguments: its id; '1' to accept it again, with no deadline.
-- Returns 1, or 0 if there is no such task.
--@include dead_list

write_even_if_full()
local id, retries = take(), take() == '1'
local stored = call('HGET', DEAD, id)
if not stored then
  return 0
end
remove_dead(id)
if retries then
  local queue, tenant, lane, task = open_parcel(match(stored, '^%S+ %S+ (.*)'))
  local t = load_tenant(load_queue(queue), tenant)
  task.due, task.deadline, task.tries, task.item, task.redelivered = now, 0, 0, false, false
  count(t.q, 'accepted')
  store(t, lane, task)
  save_all()
end
return 1
