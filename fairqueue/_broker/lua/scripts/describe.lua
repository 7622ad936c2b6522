-- The records of a queue and of some of its tenants, as JSON with the names that `records/` gives.
-- Arguments: queue, and any number of tenants.
-- Returns {the queue's, then each tenant's}. A record that does not exist is '{}'.
-- It leaves out the last tenants once it has read many strands.
--
-- A tenant's also has `strands`, the first few in each of its lanes:
--   lane, name, due
--   size, at, was_put_off   if it waits or is held; see `flow/needs.lua` and `flow/locks.lua`
--   wakes_at                if a resource holds it, until when
-- One with members has `member_count`, and `members`, the oldest few that can start and that are held:
--   name, queued, running, due, is_held
local keys = require('call.keys')
local member_records = require('records.member')
local queues = require('records.queue')
local tenants = require('records.tenant')
local describing = require('records.describing')
local locks = require('flow.locks')
local strands = require('flow.strands')

local LAST_STRAND, MOST_STRANDS = '2', 60

local function describe_strand(ctx, t, lane, member, due)
  local found = { lane = lane, name = string.match(member, '%S+$'), due = tonumber(due) }
  if not tenants.line_of(lane) then
    local s = strands.load(ctx, t, found.name)
    found.size, found.at = s.state.size, s.state.at
    if lane == 'h:order' or lane == 'h:unique' then
      found.was_put_off = locks.load(ctx, locks.id_for_strand(s)).state.was_put_off
    elseif lane == 'h:resource' and found.at then
      found.wakes_at = tonumber(redis.call('ZSCORE', keys.resource(ctx, found.at, 'sleepers'), t.id) or '')
    end
  end
  return found
end

local function first_strands(ctx, t)
  local found = {}
  for name in pairs(t.lanes) do
    local key = tenants.is_lane_of_strands(name) and keys.lane(t.q.key, t.id, name)
    local first = key and redis.call('ZRANGE', key, '0', LAST_STRAND, 'WITHSCORES') or {}
    for at = 1, #first, 2 do
      found[#found + 1] = describe_strand(ctx, t, name, first[at], first[at + 1])
    end
  end
  return found
end

local function first_members(ctx, t)
  local found = {}
  for _, lane in ipairs({ tenants.MEMBERS, tenants.HELD_MEMBERS }) do
    local key = t.lanes[lane] and keys.lane(t.q.key, t.id, lane)
    for _, name in ipairs(key and redis.call('ZRANGE', key, '0', LAST_STRAND) or {}) do
      local m = member_records.peek(ctx, t, name)
      found[#found + 1] = {
        name = name, queued = m.listed_size, running = m.running, due = m.listed_due,
        is_held = lane == tenants.HELD_MEMBERS,
      }
    end
  end
  return found
end

local function count_members(ctx, t)
  local team = t.extra.has_team and member_records.team_of(ctx, t)
  return team and team.size - redis.call('ZCARD', team.key .. ':debtors')
end

return function(ctx, args)
  local q = queues.load(ctx, args[1])
  local reply, strands_read = { describing.as_json(q) }, 0
  while args[#reply + 1] and strands_read < MOST_STRANDS do
    local t = tenants.peek(ctx, q, args[#reply + 1])
    local first, members = first_strands(ctx, t), first_members(ctx, t)
    reply[#reply + 1] = describing.as_json(t, {
      strands = first[1] and first, members = members[1] and members, member_count = count_members(ctx, t),
    })
    strands_read = strands_read + #first + #members
  end
  return reply
end
