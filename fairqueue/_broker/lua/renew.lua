-- Renews the leases that a worker names, and bills their tenants for the time run so far.
-- Arguments: any number of: lease, microseconds run.
-- Returns the leases that the worker no longer holds.
--@include leases

write_even_if_full()
local gone = {}
for id in take do
  local lease, took_us = load_lease(id), take_number()
  if lease then
    renew_lease(lease, took_us)
  else
    gone[#gone + 1] = id
  end
end
for _, q in pairs(open_queues) do
  place_all(q)
  advance_clock(q)
end
save_all()
return gone
