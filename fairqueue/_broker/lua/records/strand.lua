-- A strand's record, in the hash `strands`. `flow/strands.lua` says what a strand is.
local packing = require('call.packing')

-- size; its front's seq, due, deadline and ref; its lane; and '' or JSON of the RARE fields:
--   tokens                         its front's, by resource
--   since                          its age counts from no earlier
--   at, place, misses, is_offered  see `flow/needs.lua`
--   turn                           see `flow/asking.lua`
local FORMAT = '<ddddsss'
local RARE = { 'tokens', 'since', 'at', 'place', 'misses', 'is_offered', 'turn' }

local strand_records = {}

-- An empty strand has no record.
function strand_records.parse(stored)
  if not stored then
    return { size = 0, seq = 0, due = 0, deadline = 0, ref = '', lane = false }
  end
  local size, seq, due, deadline, ref, lane, rare = packing.unpack(FORMAT, stored)
  local state = { size = size, seq = seq, due = due, deadline = deadline, ref = ref, lane = lane }
  if rare ~= '' then
    for field, value in pairs(cjson.decode(rare)) do
      state[field] = value
    end
  end
  return state
end

function strand_records.pack(state)
  local rare
  for _, field in ipairs(RARE) do
    if state[field] then
      rare = rare or {}
      rare[field] = state[field]
    end
  end
  return state.size > 0 and packing.pack(FORMAT, state.size, state.seq, state.due, state.deadline, state.ref,
    state.lane, rare and cjson.encode(rare) or '')
end

return strand_records
