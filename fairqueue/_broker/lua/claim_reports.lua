-- Lends a worker some of a queue's reports. They go to another if it does not settle them in time.
-- Arguments: queue; the claim's name; the name of a claim that is now settled, or '';
-- '1' to take more.
-- Returns the reports, each 'kind parcel' or 'then run'.
--@include rules

write_even_if_full()
local name, claim, settled, wants_more = take(), take(), take(), take() == '1'
local reports = P .. 'q:' .. name .. ':reports'
local claims = reports .. ':claims'

if settled ~= '' then
  call('DEL', reports .. ':' .. settled)
  call('ZREM', claims, settled)
end

local claimed, mine = {}, reports .. ':' .. claim
if wants_more then
  local lapsed = call('EXISTS', mine) == 0 and due_members(claims, now, 1)[1]
  if lapsed then
    call('ZREM', claims, lapsed)
    if call('EXISTS', reports .. ':' .. lapsed) == 1 then
      call('RENAME', reports .. ':' .. lapsed, mine)
    end
  end
  -- The claim holds reports already if it took over a lapsed one, or if its last reply was lost.
  claimed = call('LRANGE', mine, 0, -1)
  budget = claimed[1] and 0 or budget
  while budget > 0 do
    local text = call('LMOVE', reports, mine, 'LEFT', 'RIGHT')
    if not text then
      break
    end
    claimed[#claimed + 1] = text
    budget = budget - 2 - #text / 4096
  end
  if claimed[1] then
    call('ZADD', claims, int(now + max(rules.lease, 10000)), claim)
  end
end

if call('EXISTS', reports, claims) == 0 then
  call('SREM', P .. 'reporting', name)
end
return claimed
