-- The lanes at the end of a tenant's or a member's record.
--
-- A plain lane's name is a priority digit, and '!' for suspects. `flow/strands.lua` and
-- `fairness/members.lua` have the other names.
local packing = require('call.packing')

local pack, unpack, sub = packing.pack, packing.unpack, string.sub

-- name, its tasks, the entries that revoked tasks left in it, and its head's due, seq and deadline
local FORMAT, NUMBERS_SIZE = '<sddddd', 5 * 8

-- An element of a lane's list: due, seq, deadline, ref.
local lane_records = { ELEMENT = '<ddds' }

function lane_records.parse_into(lanes, stored, at)
  while at <= #stored do
    local name, size, gaps, due, seq, deadline
    name, size, gaps, due, seq, deadline, at = unpack(FORMAT, stored, at)
    lanes[name] = { size = size, gaps = gaps, due = due, seq = seq, deadline = deadline }
  end
end

function lane_records.append_to(packed, lanes)
  for name, lane in pairs(lanes) do
    packed = packed .. pack(FORMAT, name, lane.size, lane.gaps, lane.due, lane.seq, lane.deadline)
  end
  return packed
end

-- A record from `rest_at` on, with one more task in a lane. Its lanes start `at`. Nil if that is empty.
function lane_records.with_one_more(stored, rest_at, at, lane)
  while at <= #stored do
    local name, length, after = unpack('<sd', stored, at)
    if name == lane then
      return sub(stored, rest_at, after - 9) .. pack('<d', length + 1) .. sub(stored, after)
    end
    at = after - 8 + NUMBERS_SIZE
  end
end

return lane_records
