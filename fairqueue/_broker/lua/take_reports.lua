-- Lends a worker some of a queue's reports. They go to another if its lease on them lapses.
-- Arguments: queue; the new lease's name; the name of a lease whose reports are all made, or '';
-- '1' to take more.
-- Returns the reports, each 'kind parcel' or 'then run'.
--@include rules

write_even_if_full()
local name, lease, finished, wants_more = take(), take(), take(), take() == '1'
local reports = P .. 'q:' .. name .. ':reports'
local leases = reports .. ':claims'

if finished ~= '' then
  call('DEL', reports .. ':' .. finished)
  call('ZREM', leases, finished)
end

local lent, mine = {}, reports .. ':' .. lease
if wants_more then
  local lapsed = call('EXISTS', mine) == 0 and due_members(leases, now, 1)[1]
  if lapsed then
    call('ZREM', leases, lapsed)
    if call('EXISTS', reports .. ':' .. lapsed) == 1 then
      call('RENAME', reports .. ':' .. lapsed, mine)
    end
  end
  -- The lease holds reports already if it took over a lapsed one, or if its last reply was lost.
  lent = call('LRANGE', mine, 0, -1)
  budget = lent[1] and 0 or budget
  while budget > 0 do
    local text = call('LMOVE', reports, mine, 'LEFT', 'RIGHT')
    if not text then
      break
    end
    lent[#lent + 1] = text
    budget = budget - 2 - #text / 4096
  end
  if lent[1] then
    call('ZADD', leases, int(now + max(rules.lease, 10000)), lease)
  end
end

if call('EXISTS', reports, leases) == 0 then
  call('SREM', P .. 'reporting', name)
end
return lent
