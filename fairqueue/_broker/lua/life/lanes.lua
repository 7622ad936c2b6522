-- Queued tasks: one list for each lane, whose head the record of its holder remembers. The holder is the
-- task's member, or its tenant if it has none or is a suspect.
-- Tasks that have keys or resources are in lanes of strands instead, which `flow/` looks after.
--
-- A task that is revoked far from both ends of its list would be slow to find. It stays there as a gap,
-- which is skipped when it reaches an end.
local keys = require('call.keys')
local packing = require('call.packing')
local lane_records = require('records.lane')
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local members = require('fairness.members')
local route = require('flow.route')
local strands = require('flow.strands')

local call, unpack, adjust = redis.call, packing.unpack, tenants.adjust
local is_of_strands, is_of_members = tenants.is_lane_of_strands, tenants.is_lane_of_members

local ELEMENT = lane_records.ELEMENT
-- How far from an end of a list a task is looked for, or put back.
local NEAR = 256

local lanes = {}

local function element_of(task)
  return packing.pack(ELEMENT, task.due, task.seq, task.deadline, task.ref)
end

local function holder_of(ctx, t, task)
  return task.member and #task.lane == 1 and member_records.load(ctx, t, task.member) or t
end

-- Nil for a gap. Its ref may belong to a later task by now.
local function task_at(ctx, holder, name, element)
  local _, seq, _, ref = unpack(ELEMENT, element)
  local task = tasks.load(ctx, ref)
  local is_here = task and task.state == tasks.QUEUED and task.seq == seq and task.lane == name
    and not task.stage and task.tenant == (holder.tenant or holder).id and task.queue == holder.q.name
  return is_here and task or nil
end

-- The list is the truth. It differs from the record only if Redis has evicted one of them.
local function reconcile(t, lane, length)
  local missing = lane.size + lane.gaps - length
  if missing ~= 0 then
    queues.count(t.q, 'evicted', math.max(0, lane.size - length))
    adjust(t, 'queued', length - lane.size)
    adjust(t, 'gaps', -lane.gaps)
    lane.size, lane.gaps = length, 0
  end
end

-- For an element that has left the list and names no task.
local function forget_gap(t, lane)
  if lane.gaps > 0 then
    lane.gaps = lane.gaps - 1
    adjust(t, 'gaps', -1)
  else
    lane.size = lane.size - 1
    adjust(t, 'queued', -1)
    queues.count(t.q, 'evicted')
  end
end

function lanes.reread_head(ctx, holder, name)
  if #name > 1 and is_of_strands(name) then
    return strands.reread_head(holder, name)
  end
  local t, lane, key = holder.tenant or holder, holder.lanes[name], keys.lane(holder.q.key, holder.id, name)
  while lane.size > 0 do
    local element = call('LINDEX', key, '0')
    if not element then
      reconcile(t, lane, 0)
    elseif lane.gaps == 0 or ctx.budget <= 0 or task_at(ctx, t, name, element) then
      lane.due, lane.seq, lane.deadline = unpack(ELEMENT, element)
      return
    else
      call('LPOP', key)
      forget_gap(t, lane)
    end
  end
  if lane.gaps > 0 then
    call('UNLINK', key)
    adjust(t, 'gaps', -lane.gaps)
  end
  holder.lanes[name] = nil
end

-- For a task whose record says that it is queued. `command` is 'RPUSH', 'LPUSH', or 'LINSERT' with
-- the element to go behind.
function lanes.push(ctx, t, task, command, behind)
  local holder = holder_of(ctx, t, task)
  local lane, key = holder.lanes[task.lane], keys.lane(t.q.key, holder.id, task.lane)
  if not lane then
    lane = { size = 0, gaps = 0, due = task.due, seq = task.seq, deadline = task.deadline }
    holder.lanes[task.lane] = lane
  elseif command == 'LPUSH' then
    lane.due, lane.seq, lane.deadline = task.due, task.seq, task.deadline
  end
  lane.size = lane.size + 1
  local q, size = t.q, task.size
  t.queued, t.bytes, q.queued, q.bytes = t.queued + 1, t.bytes + size, q.queued + 1, q.bytes + size
  t.is_placed = false
  local length
  if behind then
    length = call(command, key, 'AFTER', behind, element_of(task))
  else
    length = call(command, key, element_of(task))
  end
  if length ~= lane.size + lane.gaps then
    reconcile(t, lane, length)
  end
end

function lanes.came_before(a, b)
  return a.due < b.due or a.due == b.due and a.seq < b.seq
end

-- Returns a task to the front of its lane, behind those that came before it and are back already.
local function push_in_order(ctx, t, task)
  local holder = holder_of(ctx, t, task)
  local lane, low, behind = holder.lanes[task.lane], 0, nil
  local high = lane and lanes.came_before(lane, task) and math.min(lane.size + lane.gaps, NEAR) or 0
  while low < high do
    local middle = math.floor((low + high) / 2)
    local element, other = call('LINDEX', keys.lane(t.q.key, holder.id, task.lane), middle), {}
    if element then
      other.due, other.seq = unpack(ELEMENT, element)
    end
    if element and lanes.came_before(other, task) then
      low, behind = middle + 1, element
    else
      high = middle
    end
  end
  lanes.push(ctx, t, task, behind and 'LINSERT' or 'LPUSH', behind)
end

-- Returns a task that has been popped or has run. `command` is for `push`, or nil for its place in order.
function lanes.put_back(ctx, t, task, command)
  if route.is_needed(task) then
    return route.enter(ctx, t, task)
  elseif command then
    return lanes.push(ctx, t, task, command)
  end
  tasks.save(ctx, task, tasks.QUEUED)
  push_in_order(ctx, t, task)
end

local function count_out(t, lane, task)
  local q, size = t.q, task.size
  lane.size = lane.size - 1
  if t.queued > 0 and q.queued > 0 and t.bytes >= size and q.bytes >= size then
    t.queued, t.bytes, q.queued, q.bytes = t.queued - 1, t.bytes - size, q.queued - 1, q.bytes - size
    t.is_placed = false
  else
    adjust(t, 'queued', -1) -- Redis has evicted a record.
    adjust(t, 'bytes', -size)
  end
end

-- Takes a task off a lane with 'LPOP' or 'RPOP'. Gives nothing if it met a gap.
function lanes.pop(ctx, holder, name, command)
  if #name > 1 and is_of_strands(name) then
    local s = strands.first_in(ctx, holder, name)
    return s and route.take(ctx, s, command == 'RPOP')
  elseif #name > 1 and is_of_members(name) then
    local m = members.oldest(ctx, holder, name)
    local task = m and lanes.pop(ctx, m, next(m.lanes), command)
    members.place(ctx, holder)
    return task
  end
  local t, lane = holder.tenant and member_records.touch(holder) or holder, holder.lanes[name]
  local element = call(command, keys.lane(t.q.key, holder.id, name))
  local task = element and task_at(ctx, holder, name, element)
  if task then
    count_out(t, lane, task)
  elseif element then
    forget_gap(t, lane)
  end
  lanes.reread_head(ctx, holder, name)
  return task or nil
end

-- The count for LREM that removes an element which is near an end of its list. Nil for any other.
local function nearer_end(key, element)
  if call('LPOS', key, element, 'MAXLEN', NEAR) then
    return '1'
  elseif call('LPOS', key, element, 'RANK', '-1', 'MAXLEN', NEAR) then
    return '-1'
  end
end

-- For a queued task in a plain lane.
function lanes.would_leave_gap(ctx, t, task)
  return not nearer_end(keys.lane(t.q.key, holder_of(ctx, t, task).id, task.lane), element_of(task))
end

-- Takes a queued task out of its plain lane, and returns that lane's holder. The caller must end the task,
-- and then call `reread_head`.
function lanes.remove(ctx, t, task)
  local holder, element = holder_of(ctx, t, task), element_of(task)
  local lane, key = holder.lanes[task.lane], keys.lane(t.q.key, holder.id, task.lane)
  if not lane then
    return holder -- Redis has evicted its record.
  end
  count_out(t, lane, task)
  local from_end = nearer_end(key, element)
  if from_end then
    call('LREM', key, from_end, element)
  else
    lane.gaps = lane.gaps + 1
    adjust(t, 'gaps', 1)
  end
  return holder
end

local function add_first_tasks(ctx, holder, name, most, found)
  if is_of_members(name) then
    for rank = 0, 3 do
      local m = holder.lanes[name] and ctx.budget > 0 and members.oldest(ctx, holder, name, rank > 0 and rank)
      if m then
        lanes.first_tasks(ctx, m, most / 4, found)
      end
    end
    return
  end
  lanes.reread_head(ctx, holder, name)
  if holder.lanes[name] and is_of_strands(name) then
    for _, task in ipairs(strands.first_tasks(ctx, holder, name, most)) do
      found[#found + 1] = task
    end
  elseif holder.lanes[name] then
    for _, element in ipairs(call('LRANGE', keys.lane(holder.q.key, holder.id, name), 0, most - 1)) do
      found[#found + 1] = task_at(ctx, holder, name, element)
    end
  end
end

-- Adds the first tasks of each of the holder's lanes to `found`. They stay where they are.
function lanes.first_tasks(ctx, holder, most, found)
  local names = {}
  for name in pairs(holder.lanes) do
    names[#names + 1] = name
  end
  -- What can start comes before what waits behind it.
  table.sort(names, function(a, b)
    return (tenants.line_of(a) and 'a' or 'b') .. a < (tenants.line_of(b) and 'a' or 'b') .. b
  end)
  for _, name in ipairs(names) do
    if ctx.budget > 0 then
      member_records.touch(holder)
      add_first_tasks(ctx, holder, name, most, found)
    end
  end
  return found
end

return lanes
