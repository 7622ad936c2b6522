-- Moves messages from the serving end of a stock Celery list into their lanes. They were accepted
-- when they were published, so nothing refuses or charges them.
-- Arguments: the list's key, the caller's clock, then any number of: message, arrival.
-- Returns how many it moved. It stops where another worker got to the list first.
--@include batches

write_even_if_full()
local list, skew, moved = take(), now - take_number(), 0
for message in take do
  if call('LINDEX', list, -1) ~= message then
    break
  end
  local t, lane, task = open_arrival(take(), skew)
  call('RPOP', list)
  count(t.q, 'accepted')
  accept(t, lane, task)
  moved = moved + 1
end
save_batches()
save_all()
return moved
