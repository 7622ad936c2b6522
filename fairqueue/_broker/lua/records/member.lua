-- The records of a tenant's members in one queue, and of their team. They are one hash, which exists while
-- any member has work or a debt. A call reads each once, and `life/commit.lua` writes it once.
--
-- A member has lanes, as a tenant has, and either is a lane's holder. Its tasks count among its tenant's.
local keys = require('call.keys')
local packing = require('call.packing')
local lane_records = require('records.lane')
local memory = require('records.memory')
local tenants = require('records.tenant')

local unpack_list = unpack
local call, pack, unpack, max = redis.call, packing.pack, packing.unpack, math.max

-- Each starts with what `life/appending.lua` changes.
local TEAM, TEAM_FIELD = '<' .. string.rep('d', 17), '*'
local MEMBER_FRONT = '<dd'
local MEMBER, LANES_AT = MEMBER_FRONT .. string.rep('d', 9) .. 'BB', 11 * 8 + 2 + 1
local LANE_NAMES = { tenants.MEMBERS, tenants.HELD_MEMBERS }
local LANE_NUMBERS = { [false] = 0, [tenants.MEMBERS] = 1, [tenants.HELD_MEMBERS] = 2 }
-- With this weight a member's `used` is in microseconds, and its team's clock is not rebased.
local WEIGHT = 1000

local member_records = {}

local function blank_team(ctx, key)
  return {
    -- The sums of its members' counts; how many have a record; how many can start a task.
    tasks = 0, running = 0, size = 0, ready = 0,
    -- When its clock was at 0, and the earliest deadline among its members' heads.
    born = ctx.now, deadline = 0,
    -- As a queue has them for its tenants.
    clock = 0, lifted = 0, most_used = 0, least_debt = 0,
    unpaid = 0, unpaid_until = 0, usual_debt = 0, inherited_until = 0, median_us = 0, extra = {},
    -- The account of the tasks that have no member.
    own = { used = 0, estimate_us = 0, weight = WEIGHT, running = 0 },

    key = key, stored = false,
  }
end

local function pack_team(team)
  return pack(TEAM, team.tasks, team.running, team.size, team.ready, team.born, team.deadline, team.clock,
    team.lifted, team.most_used, team.least_debt, team.unpaid, team.unpaid_until, team.usual_debt,
    team.inherited_until, team.median_us, team.own.used, team.own.estimate_us)
end

local function parse_team(team, stored)
  team.tasks, team.running, team.size, team.ready, team.born, team.deadline, team.clock,
    team.lifted, team.most_used, team.least_debt, team.unpaid, team.unpaid_until, team.usual_debt,
    team.inherited_until, team.median_us, team.own.used, team.own.estimate_us = unpack(TEAM, stored)
  team.stored = stored
end

local function blank(t, name)
  return {
    -- `tasks` is all that count toward its bound, and those that are running.
    tasks = 0, running = 0, lanes = {},
    -- As a tenant has them.
    used = 0, estimate_us = 0, weight = WEIGHT, since = 0, is_active = false, extra = {},
    -- What `fairness/members.lua` last put in its tenant's lanes and sorted sets for it.
    listed_lane = false, listed_size = 0, listed_due = 0, listed_rank = 0, listed_expiry = 0, listed_debt = 0,

    name = name, id = t.id .. '/' .. name, stored = false,
  }
end

local function pack_member(m)
  return lane_records.append_to(pack(MEMBER, m.tasks, m.listed_size, m.running, m.used, m.estimate_us,
    m.since, m.extra.left_unpaid or 0, m.listed_due, m.listed_rank, m.listed_expiry, m.listed_debt,
    LANE_NUMBERS[m.listed_lane], m.is_active and 1 or 0), m.lanes)
end

local function parse_member(m, stored)
  local lane, active
  m.tasks, m.listed_size, m.running, m.used, m.estimate_us, m.since,
    m.extra.left_unpaid, m.listed_due, m.listed_rank, m.listed_expiry, m.listed_debt,
    lane, active = unpack(MEMBER, stored)
  m.listed_lane, m.is_active, m.stored = LANE_NAMES[lane] or false, active == 1, stored
  lane_records.parse_into(m.lanes, stored, LANES_AT)
end

function member_records.has_team(t)
  return t.team or t.extra.has_team
end

-- What a team leaves if Redis evicts its tenant's record is removed before the next team begins.
local function remove_team(t)
  local key, lane = keys.members(t.q.key, t.id), keys.lane(t.q.key, t.id, '')
  call('UNLINK', key, key .. ':ranks', key .. ':expiry', key .. ':debtors', lane .. tenants.MEMBERS,
    lane .. tenants.HELD_MEMBERS)
end

-- `name` is optional: a member that the caller will load next, which then takes no command of its own.
function member_records.team_of(ctx, t, name)
  if t.team then
    return t.team
  end
  local key = keys.members(t.q.key, t.id)
  local stored = t.extra.has_team and call('HMGET', key, TEAM_FIELD, name or TEAM_FIELD) or {}
  local shelf = memory.shelf_of(key)
  local team = memory.take(shelf, TEAM_FIELD, stored[1] or false)
  if not team then
    team = blank_team(ctx, key)
    if stored[1] then
      parse_team(team, stored[1])
    end
  end
  -- These last for one call.
  team.shelf, team.members, team.changed = shelf, {}, {}
  team.read_ahead_name, team.read_ahead = name, stored[2]
  team.rules, team.estimate_us, team.own.among = t.q.rules, t.estimate_us, team
  team.is_new, t.team = not t.extra.has_team, team
  return team
end

-- The member, only to be looked at.
function member_records.peek(ctx, t, name)
  local team = t.team or member_records.team_of(ctx, t, name)
  local m = team.members[name]
  if m then
    return m
  end
  local stored = team.read_ahead or false
  if name ~= team.read_ahead_name then
    stored = team.stored and call('HGET', team.key, name)
  end
  m = memory.take(team.shelf, name, stored)
  if not m then
    m = blank(t, name)
    if stored then
      parse_member(m, stored)
    end
  end
  -- These last for one call.
  m.tenant, m.q, m.among, m.is_changed, m.is_placed = t, t.q, team, false, true
  team.members[name], ctx.budget = m, ctx.budget - 2
  return m
end

-- Has a holder indexed again, and written at the end of the call. Returns its tenant.
function member_records.touch(holder)
  if holder.tenant then
    local changed = holder.among.changed
    if not holder.is_changed then
      holder.is_changed, changed[#changed + 1] = true, holder
    end
    holder.is_placed = false
  end
  return tenants.touch(holder.tenant or holder)
end

-- The member, to be changed.
function member_records.load(ctx, t, name)
  local m = member_records.peek(ctx, t, name)
  member_records.touch(m)
  return m
end

-- How many members have a task, and not only a debt.
function member_records.count_with_work(team)
  return team.size - (team.least_debt > 0 and call('ZCARD', team.key .. ':debtors') or 0)
end

-- Moves `tasks` or `running` of a member and of its team together. Nothing happens if `name` is none.
function member_records.adjust(ctx, t, name, figure, by)
  if name then
    local m = member_records.load(ctx, t, name)
    m[figure], m.among[figure] = max(0, m[figure] + by), max(0, m.among[figure] + by)
  end
end

-- The stored team and member with one more task at the back of a lane, and the tasks that the member then
-- holds at most. Nil if that lane is empty, since an index would then change.
function member_records.with_one_more(team, member, lane)
  local tasks, size, rest_at = unpack(MEMBER_FRONT, member)
  local rest = lane_records.with_one_more(member, rest_at, LANES_AT, lane)
  if rest then
    return pack('<d', unpack('<d', team) + 1) .. string.sub(team, 9),
      pack(MEMBER_FRONT, tasks + 1, size + 1) .. rest, tasks + 1
  end
end

member_records.TEAM_FIELD = TEAM_FIELD

-- For a tenant that has been placed. `is_idle` says that it has no task of any kind.
function member_records.save(t, is_idle)
  local team, writes, deletes = t.team, {}, {}
  for _, m in ipairs(team and team.changed or {}) do
    local packed = (m.tasks > 0 or m.listed_lane or m.listed_debt > 0) and pack_member(m)
    team.size = team.size + (packed and 1 or 0) - (m.stored and 1 or 0)
    if packed and packed ~= m.stored then
      writes[#writes + 1], writes[#writes + 2] = m.name, packed
    elseif m.stored and not packed then
      deletes[#deletes + 1] = m.name
    end
    m.stored, team.shelf[m.name] = packed, packed and m or nil
  end
  if is_idle or team and team.size <= 0 then
    if t.extra.has_team or team and not team.is_new then
      remove_team(t)
    end
    t.extra.has_team = nil
  elseif team then
    if deletes[1] then
      call('HDEL', team.key, unpack_list(deletes))
    end
    team.stored, team.shelf[TEAM_FIELD], t.extra.has_team = pack_team(team), team, true
    call('HSET', team.key, TEAM_FIELD, team.stored, unpack_list(writes))
  end
end

-- For a team that is about to list its first member.
function member_records.begin(t)
  t.team.is_new = false
  remove_team(t)
end

return member_records
