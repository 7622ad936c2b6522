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

local claimed = {}
if wants_more then
  local lapsed = due_members(claims, now, 1)[1]
  local source = lapsed and reports .. ':' .. lapsed or reports
  while budget > 0 do
    local text = call('LMOVE', source, reports .. ':' .. claim, 'LEFT', 'RIGHT')
    if not text then
      break
    end
    claimed[#claimed + 1] = text
    budget = budget - (lapsed and 0 or 2 + #text / 4096)
  end
  if lapsed then
    call('ZREM', claims, lapsed)
  end
  if #claimed > 0 then
    call('ZADD', claims, int(now + max(rules.lease, 10000)), claim)
  end
end

if call('EXISTS', reports, claims) == 0 then
  call('SREM', P .. 'reporting', name)
end
return claimed
