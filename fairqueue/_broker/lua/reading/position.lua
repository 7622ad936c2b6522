-- How many of its tenant's tasks in its queue are to start before a queued task.
--
-- It is exact in one list. Among many strands or members, a sample stands for the rest.
local keys = require('call.keys')
local util = require('call.util')
local member_records = require('records.member')
local tasks = require('records.task')
local tenants = require('records.tenant')
local member_choice = require('fairness.member_choice')
local route = require('flow.route')
local lines = require('reading.lines')

local call, int, min, floor = redis.call, util.int, math.min, math.floor

local SAMPLE = 16

local position = {}

-- Evenly spread members among the first `count` of a sorted set, and how many each stands for.
local function sample(key, count)
  local found, size = {}, min(count, SAMPLE)
  for i = 1, size do
    local rank = floor((i - 0.5) * count / size)
    found[i] = call('ZRANGE', key, rank, rank)[1]
  end
  return found, count / math.max(1, size)
end

local function before_in_strand(ctx, s, task)
  if s.state.size == 0 or s.state.seq >= task.seq then
    return 0
  end
  return 1 + call('ZCOUNT', keys.strand(ctx, s.id), '-inf', '(' .. int(task.seq))
end

-- `own` is the task's strand, if it is in this lane.
local function before_in_strands(ctx, holder, lane, task, own)
  local key, count = lines.key_of(holder, lane), 0
  local older = holder.lanes[lane].size > SAMPLE and call('ZCOUNT', key, '-inf', int(task.due)) or 0
  local entries, each = sample(key, older > SAMPLE and older or min(SAMPLE, call('ZCARD', key)))
  for _, s in ipairs(lines.strands_at(ctx, holder, entries)) do
    count = count + (s ~= own and each * before_in_strand(ctx, s, task) or 0)
  end
  return count
end

local function before_in_list(holder, name, task)
  local key, lane = lines.key_of(holder, name), holder.lanes[name]
  local index = name == task.lane and lines.index_in(key, name, task) or lines.count_older(key, task)
  return index * lane.size / (lane.size + lane.gaps)
end

-- Among the holder's own tasks that can start, but for those in the task's strand.
local function before_in_holder(ctx, holder, task, own, priority)
  local count = 0
  for name, lane in pairs(holder.lanes) do
    local is_open = name ~= tenants.MEMBERS and tenants.line_of(name)
    if is_open and string.byte(name) < priority then
      count = count + lane.size
    elseif is_open and string.byte(name) == priority and tenants.is_lane_of_strands(name) then
      count = count + before_in_strands(ctx, holder, name, task, own)
    elseif is_open and string.byte(name) == priority then
      count = count + before_in_list(holder, name, task)
    end
  end
  return count
end

local function open_tasks_of(t)
  local count = 0
  for name, lane in pairs(t.lanes) do
    count = count + (name ~= tenants.MEMBERS and tenants.line_of(name) and lane.size or 0)
  end
  return count
end

-- What the other members start while the holder starts `turns`. They get equal time.
local function among_members(ctx, t, holder, turns, is_bumped)
  local team, key = member_records.team_of(ctx, t), lines.members_key(t, tenants.MEMBERS)
  local account, own_rank = holder == t and team.own or holder, member_choice.rank(team.own)
  local rank = holder == t and own_rank or member_choice.rank(holder)
  if holder == t and (is_bumped or tenants.has_bumped(t)) then
    rank = member_choice.BUMPED_RANK
  end
  local function starts_of(other, size, is_first)
    local is_known = account.estimate_us > 0 and other.estimate_us > 0
    local for_each_turn = is_known and account.estimate_us / other.estimate_us or 1
    return min(size, (is_first and 1 or 0) + turns * for_each_turn)
  end
  local place = holder ~= t and call('ZRANK', key, holder.name)
    or call('ZCOUNT', key, '-inf', '(' .. int(rank))
  local names, each = sample(key, call('ZCARD', key))
  local count = place
  for _, name in ipairs(names) do
    local m, is_first = member_records.peek(ctx, t, name), call('ZRANK', key, name) < place
    if m ~= holder then
      count = count + each * (starts_of(m, m.listed_size, is_first) - (is_first and 1 or 0))
    end
  end
  if holder ~= t then
    count = count + starts_of(team.own, open_tasks_of(t), own_rank <= rank or tenants.has_bumped(t))
  end
  return count
end

-- Returns that number; how many of them are in the task's own strand, and of its own member; and that
-- strand, if it has one.
function position.of(ctx, t, task)
  local s = task.stage and route.strand_of(ctx, t, task)
  local is_of_member = task.member and string.sub(task.lane, 2, 2) ~= '!'
  local holder = is_of_member and member_records.peek(ctx, t, task.member) or t
  local lane = s and s.state.lane or task.lane
  local in_strand = s and before_in_strand(ctx, s, task) or 0
  local priority = string.byte(tenants.line_of(lane) and lane or task.lane)
  local count = in_strand + before_in_holder(ctx, holder, task, s, priority)
  local in_holder, is_bumped = floor(count + 0.5), string.sub(task.lane, 1, 1) == tasks.BUMPED
  if t.lanes[tenants.MEMBERS] or holder ~= t then
    count = count + among_members(ctx, t, holder, count, is_bumped)
  end
  if s and task.stage ~= tasks.AT_RESOURCES then
    -- The other keys move on beside its own, whose owner goes first if it has not started.
    count = math.max(count, in_strand + (tenants.is_held_lane(lane) and 1 or 0))
    for _, name in ipairs({ 'w:order', 'h:order' }) do
      count = count + (t.lanes[name] and not is_bumped and before_in_strands(ctx, t, name, task, s) or 0)
    end
  end
  return floor(count + 0.5), in_strand, in_holder, s
end

return position
