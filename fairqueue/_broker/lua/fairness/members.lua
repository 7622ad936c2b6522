-- The sorted sets that index a tenant's members, as `fairness/index.lua` does for a queue's tenants.
--
-- A member's own lanes hold its tasks that can start. Two of the tenant's lanes stand for all of those,
-- and are sorted sets of members by the age of their heads:
--   'members'    those that can start a task. `ranks` has the same by their rank.
--   'h:member'   those at `member_max_running`, whose tasks are held
-- So the queue sees one tenant, whatever its members.
local keys = require('call.keys')
local util = require('call.util')
local member_records = require('records.member')
local queues = require('records.queue')
local tenants = require('records.tenant')
local member_choice = require('fairness.member_choice')

local call, int, earlier, max = redis.call, util.int, util.earlier, math.max
local READY, HELD = tenants.MEMBERS, tenants.HELD_MEMBERS

local members = {}

-- A team's clock is never rebased, so very large costs can take it past any whole number of 64 bits.
local function score_of(used)
  return used < 2 ^ 53 and int(used) or string.format('%.17g', used)
end

local function lane_key(t, name)
  return keys.lane(t.q.key, t.id, name)
end

local function resize(t, name, by)
  local lane = t.lanes[name] or { size = 0, gaps = 0, due = math.huge, seq = 0, deadline = t.team.deadline }
  by = max(by, -lane.size)
  lane.size = lane.size + by
  t.lanes[name] = lane.size > 0 and lane or nil
  if name == HELD then
    queues.count(t.q, 'waiting:member', by)
  end
  return lane
end

local function reread_due(ctx, t, name)
  if t.lanes[name] then
    local due = util.first_score(lane_key(t, name))
    t.lanes[name].due = due > 0 and due or ctx.now
  end
end

local function reread_deadline(t)
  local team = t.team
  team.deadline = util.first_score(team.key .. ':expiry')
  for _, name in ipairs({ READY, HELD }) do
    if t.lanes[name] then
      t.lanes[name].deadline = team.deadline
    end
  end
end

local function place_in_lane(ctx, t, m, name, size, due)
  local old_name, old_due = m.listed_lane, m.listed_due
  local old = old_name and t.lanes[old_name]
  local was_oldest = old and old.due == old_due and (name ~= old_name or due > old_due)
  if name then
    local lane = resize(t, name, size - (name == old_name and old and m.listed_size or 0))
    lane.due = math.min(lane.due, due)
    if name ~= old_name or due ~= old_due then
      call('ZADD', lane_key(t, name), int(due), m.name)
    end
  end
  if old_name and old_name ~= name then
    resize(t, old_name, -m.listed_size)
    call('ZREM', lane_key(t, old_name), m.name)
  end
  if was_oldest then
    reread_due(ctx, t, old_name)
  end
  m.listed_lane, m.listed_size, m.listed_due = name, size, due
end

local function place_by_rank(team, m, was_ready, is_ready)
  local rank = is_ready and member_choice.rank(m) or 0
  if is_ready and not (was_ready and rank == m.listed_rank) then
    call('ZADD', team.key .. ':ranks', score_of(rank), m.name)
  elseif was_ready and not is_ready then
    call('ZREM', team.key .. ':ranks', m.name)
  end
  m.listed_rank, team.ready = rank, max(0, team.ready + (is_ready and 1 or 0) - (was_ready and 1 or 0))
end

-- 0 is "not in the set".
local function list(key, m, score)
  if score == 0 then
    call('ZREM', key, m.name)
  else
    call('ZADD', key, score_of(score), m.name)
  end
end

local function place_member(ctx, t, m)
  local team, size, due, deadline = t.team, 0, 0, 0
  if team.is_new and m.tasks > 0 then
    member_records.begin(t)
  end
  for _, lane in pairs(m.lanes) do
    size, due, deadline = size + lane.size, earlier(due, max(1, lane.due)), earlier(deadline, lane.deadline)
  end
  local name = size > 0 and (member_choice.is_capped(ctx, m) and HELD or READY)
  local was_ready = m.listed_lane == READY
  if name == READY and not was_ready then
    member_choice.lift(ctx, m)
    m.since = m.listed_lane and ctx.now or 0 -- Time spent held is not lateness.
  end
  place_by_rank(team, m, was_ready, name == READY)
  place_in_lane(ctx, t, m, name, size, name == READY and max(due, math.min(m.since, ctx.now)) or due)
  if deadline ~= m.listed_expiry then
    list(team.key .. ':expiry', m, deadline)
    m.listed_expiry = deadline
    reread_deadline(t)
  end
  local debt = m.tasks == 0 and member_choice.debt_of_idle(ctx, m) or 0
  if debt ~= m.listed_debt then
    list(team.key .. ':debtors', m, debt)
    m.listed_debt, team.least_debt = debt, earlier(team.least_debt, debt)
  end
  m.is_placed = true
end

local function forget_debtors(ctx, t)
  local key = t.team.key .. ':debtors'
  for _, name in ipairs(call('ZRANGEBYSCORE', key, '-inf', score_of(t.team.clock + 1), 'LIMIT', '0', '3')) do
    local m = member_records.load(ctx, t, name)
    call('ZREM', key, name)
    m.listed_debt, m.used = 0, math.min(m.used, t.team.clock)
    place_member(ctx, t, m)
  end
  t.team.least_debt = util.first_score(key)
end

-- Brings the tenant's lanes in line with the members that the call has changed.
function members.place(ctx, t)
  local team = t.team
  for _, m in ipairs(team.changed) do
    if not m.is_placed then
      place_member(ctx, t, m)
    end
  end
  if team.least_debt > 0 and team.least_debt <= team.clock + 1 and ctx.budget > 0 then
    forget_debtors(ctx, t)
  end
  if t.queued == 0 and next(t.lanes) then
    tenants.adjust(t, 'queued', select(2, next(t.lanes)).size) -- Redis has evicted a key.
  end
end

-- Returns true if there was one.
local function relist_first_by_rank(ctx, t)
  local m = member_choice.first_ready(ctx, t, '0')[1]
  return m and call('ZADD', lane_key(t, READY), int(m.listed_due), m.name)
end

-- The member with the oldest head in one of the two lanes, to be changed. The sorted set is the truth. It
-- differs from the records only if Redis has evicted a key, and then this mends one thing and gives nothing.
function members.oldest(ctx, t, lane, rank)
  local name = call('ZRANGE', lane_key(t, lane), rank or 0, rank or 0)[1]
  local m = name and member_records.load(ctx, t, name)
  if m and m.listed_lane == lane then
    t.lanes[lane].due = rank and t.lanes[lane].due or m.listed_due
    return m
  elseif m then
    call('ZREM', lane_key(t, lane), name)
  elseif not (rank or lane == READY and relist_first_by_rank(ctx, t)) then
    local lost = t.lanes[lane].size
    member_records.team_of(ctx, t)
    queues.count(t.q, 'evicted', lost)
    tenants.adjust(t, 'queued', -lost)
    resize(t, lane, -lost)
  end
end

-- The member whose head has the earliest deadline, in the same way.
function members.most_urgent(ctx, t)
  local key = member_records.team_of(ctx, t).key .. ':expiry'
  local name, deadline = util.first(key)
  local m = name and member_records.load(ctx, t, name)
  if m and m.listed_expiry ~= deadline then
    list(key, m, m.listed_expiry)
  end
  reread_deadline(t)
  return m
end

-- Judges up to `most` held members by the tenant's settings as they are now, and mends what Redis evicted.
function members.review(ctx, t, most)
  for _, lane in ipairs({ READY, HELD }) do
    local m = t.lanes[lane] and members.oldest(ctx, t, lane)
    if m and lane == READY then
      call('ZADD', t.team.key .. ':ranks', 'NX', score_of(m.listed_rank), m.name)
    end
  end
  for _, name in ipairs(t.lanes[HELD] and call('ZRANDMEMBER', lane_key(t, HELD), most) or {}) do
    local m = member_records.load(ctx, t, name)
    member_records.adjust(ctx, t, name, 'running', math.min(0, t.running - m.running))
  end
end

return members
