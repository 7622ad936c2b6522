-- Renews a worker's lease on some of a queue's reports, and drops those that it has made.
-- Arguments: queue; the lease's name; how many of its reports, the last ones, are still to make.
-- Returns 1, or 0 if the lease lapsed and another worker has taken it over.
--@include rules

write_even_if_full()
local reports, lease, left = P .. 'q:' .. take() .. ':reports', take(), take_number()
local leases, mine = reports .. ':claims', reports .. ':' .. lease

if not call('ZSCORE', leases, lease) then
  return 0
elseif left > 0 then
  call('LTRIM', mine, -left, -1)
else
  call('DEL', mine)
end
call('ZADD', leases, int(now + max(rules.lease, 10000)), lease)
return 1
