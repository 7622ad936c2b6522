-- A worker holds a task without starting it, for Celery's own rate limit. Until it starts, the task
-- may run again if that worker is lost.
-- Arguments: the lease; '1' if the task may run again from now on.
-- Returns 1, or 0 if the lease is gone or the task is past its latest start.
--@include leases
--@include upkeep

write_even_if_full()
local lease = load_lease(take())
if not lease or is_overdue(lease.t.q, lease.task.due, lease.task.deadline) then
  return 0
end
lease.again = take() == '1'
save_lease(lease)
return 1
