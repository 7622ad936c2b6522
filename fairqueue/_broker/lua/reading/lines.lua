-- A tenant's lanes as a person sees them: what can start, by priority; then what waits; then what is held.
--
-- A row is the lanes that take turns by arrival: a plain lane and the lane of strands with its priority.
-- Any other lane is a row by itself. Nothing here writes.
local keys = require('call.keys')
local packing = require('call.packing')
local lane_records = require('records.lane')
local tasks = require('records.task')
local tenants = require('records.tenant')
local member_choice = require('fairness.member_choice')
local strands = require('flow.strands')
local lanes = require('life.lanes')

local call = redis.call

-- How far from the ends of a list an element is looked for, and how far around where its age would put it.
local NEAR_END, NEAR_PLACE = 2000, 100

local lines = {}

-- The name of the row that a lane is in.
function lines.row_of(lane)
  return (string.gsub(lane, '%*$', ''))
end

function lines.has_bumped_member(ctx, t)
  if t.lanes[tenants.MEMBERS] then
    local first = call('ZRANGE', lines.members_key(t, tenants.MEMBERS), 0, 0, 'WITHSCORES')
    ctx.budget = ctx.budget - 1
    return tonumber(first[2]) == member_choice.BUMPED_RANK
  end
end

-- Rows sort by this number.
local function order_of(name, members_lead)
  if name == tenants.MEMBERS then
    return members_lead and string.byte(tasks.BUMPED) * 1000 + 999 or 99999
  end
  local base = tenants.line_of(name) and string.byte(name) or tenants.is_held_lane(name) and 200 or 100
  return base * 1000 + (string.byte(name, 2) or 0) + (string.byte(name, 3) or 0)
end

-- Each has its `name`, its `order`, and the names of its lanes: `list`, `strands` or `members`.
-- With `members_lead`, the members come before all of the tenant's own tasks but the bumped.
function lines.rows(holder, members_lead)
  local rows, by_name = {}, {}
  for lane in pairs(holder.lanes) do
    local name = lines.row_of(lane)
    if not by_name[name] then
      by_name[name] = { name = name, order = order_of(name, members_lead) }
      rows[#rows + 1] = by_name[name]
    end
    if tenants.is_lane_of_members(lane) then
      by_name[name].members = lane
    elseif tenants.is_lane_of_strands(lane) then
      by_name[name].strands = lane
    else
      by_name[name].list = lane
    end
  end
  table.sort(rows, function(a, b)
    return a.order < b.order or a.order == b.order and a.name < b.name
  end)
  return rows
end

function lines.key_of(holder, lane)
  return keys.lane(holder.q.key, holder.id, lane)
end

-- The sorted set that has a row's members in turn.
function lines.members_key(t, lane)
  return lane == tenants.MEMBERS and keys.members(t.q.key, t.id) .. ':ranks' or lines.key_of(t, lane)
end

-- The strand at each of these entries of a lane.
function lines.strands_at(ctx, holder, entries)
  local found = {}
  for i, entry in ipairs(entries) do
    found[i] = strands.load(ctx, holder.tenant or holder, string.match(entry, '%S+$'))
  end
  return found
end

local function was_bumped_later(a, b)
  return a.seq > b.seq
end

-- How many of a list's elements go before `task`, if they are in that order.
local function count_before(key, task, goes_before)
  local low, high, other = 0, call('LLEN', key), {}
  while low < high do
    local middle = math.floor((low + high) / 2)
    other.due, other.seq = packing.unpack(lane_records.ELEMENT, call('LINDEX', key, middle))
    if goes_before(other, task) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

function lines.count_older(key, task)
  return count_before(key, task, lanes.came_before)
end

-- A task's index in a list, and true; or about where it would be. `hint` is optional: where it last was.
function lines.index_in(key, lane, task, hint)
  local element = packing.pack(lane_records.ELEMENT, task.due, task.seq, task.deadline, task.ref)
  local index = hint and call('LINDEX', key, hint) == element and hint
    or call('LPOS', key, element, 'MAXLEN', NEAR_END)
    or call('LPOS', key, element, 'RANK', '-1', 'MAXLEN', NEAR_END)
  if index then
    return index, true
  end
  local is_bumped = string.sub(lane, 1, 1) == tasks.BUMPED
  index = count_before(key, task, is_bumped and was_bumped_later or lanes.came_before)
  local from = math.max(0, index - NEAR_PLACE)
  for at, other in ipairs(call('LRANGE', key, from, index + NEAR_PLACE)) do
    if other == element then
      return from + at - 1, true
    end
  end
  return math.min(index, hint or index), false
end

-- 'queued' or 'held', for a task that is due. `lane` is nil while it is still in the schedule.
function lines.state_in(ctx, t, lane)
  local is_all_held = t.q.is_paused or t.is_paused or t.held_until > ctx.now
  return (is_all_held or lane and tenants.is_held_lane(lane)) and 'held' or 'queued'
end

return lines
