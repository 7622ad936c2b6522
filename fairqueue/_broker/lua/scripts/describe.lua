-- The records of a queue and of some of its tenants, as JSON with the names that `records/` gives.
-- Arguments: queue, and any number of tenants.
-- Returns {the queue's, then each tenant's}. A record that does not exist is '{}'.
-- A tenant's also has `strands`: the lane, name, size and `at` of the first few in each of its lanes.
local keys = require('call.keys')
local queues = require('records.queue')
local tenants = require('records.tenant')
local describing = require('records.describing')
local strands = require('flow.strands')

local LAST_STRAND = '2'

local function first_strands(ctx, t)
  local found = {}
  for name in pairs(t.lanes) do
    local key = tenants.is_lane_of_strands(name) and keys.lane(t.q.key, t.id, name)
    for _, member in ipairs(key and redis.call('ZRANGE', key, '0', LAST_STRAND) or {}) do
      local s = strands.load(ctx, t, string.match(member, '%S+$'))
      found[#found + 1] = { lane = name, name = s.name, size = s.state.size, at = s.state.at }
    end
  end
  return found[1] and found
end

return function(ctx, args)
  local q = queues.load(ctx, args[1])
  local reply = { describing.as_json(q) }
  for at = 2, #args do
    local t = tenants.peek(ctx, q, args[at])
    reply[at] = describing.as_json(t, first_strands(ctx, t))
  end
  return reply
end
