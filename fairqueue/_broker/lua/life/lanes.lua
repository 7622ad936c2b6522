-- A tenant's queued tasks: one list for each lane, whose head the tenant's record remembers.
-- Tasks that have keys or resources are in lanes of strands instead, which `flow/` looks after.
--
-- A task that is revoked far from both ends of its list would be slow to find. It stays there as a gap,
-- which is skipped when it reaches an end.
local keys = require('call.keys')
local packing = require('call.packing')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local route = require('flow.route')
local strands = require('flow.strands')

local call, unpack, adjust = redis.call, packing.unpack, tenants.adjust
local is_of_strands = tenants.is_lane_of_strands

-- An element of a list: due, seq, deadline, ref.
local ELEMENT = '<ddds'
-- How far from an end of a list a task is looked for, or put back.
local NEAR = 256

local lanes = { ELEMENT = ELEMENT }

local function element_of(task)
  return packing.pack(ELEMENT, task.due, task.seq, task.deadline, task.ref)
end

-- Nil for a gap. Its ref may belong to a later task by now.
local function task_at(ctx, t, name, element)
  local _, seq, _, ref = unpack(ELEMENT, element)
  local task = tasks.load(ctx, ref)
  local is_here = task and task.state == tasks.QUEUED and task.seq == seq and task.lane == name
    and not task.stage and task.tenant == t.id and task.queue == t.q.name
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

function lanes.reread_head(ctx, t, name)
  if is_of_strands(name) then
    return strands.reread_head(t, name)
  end
  local lane, key = t.lanes[name], keys.lane(t.q.key, t.id, name)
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
  t.lanes[name] = nil
end

-- For a task whose record says that it is queued. `command` is 'RPUSH', 'LPUSH', or 'LINSERT' with
-- the element to go behind.
function lanes.push(t, task, command, behind)
  local lane, key = t.lanes[task.lane], keys.lane(t.q.key, t.id, task.lane)
  if not lane then
    lane = { size = 0, gaps = 0, due = task.due, seq = task.seq, deadline = task.deadline }
    t.lanes[task.lane] = lane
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
local function push_in_order(t, task)
  local lane, low, behind = t.lanes[task.lane], 0, nil
  local high = lane and lanes.came_before(lane, task) and math.min(lane.size + lane.gaps, NEAR) or 0
  while low < high do
    local middle = math.floor((low + high) / 2)
    local element, other = call('LINDEX', keys.lane(t.q.key, t.id, task.lane), middle), {}
    if element then
      other.due, other.seq = unpack(ELEMENT, element)
    end
    if element and lanes.came_before(other, task) then
      low, behind = middle + 1, element
    else
      high = middle
    end
  end
  lanes.push(t, task, behind and 'LINSERT' or 'LPUSH', behind)
end

-- Returns a task that has been popped or has run. `command` is for `push`, or nil for its place in order.
function lanes.put_back(ctx, t, task, command)
  if route.is_needed(task) then
    return route.enter(ctx, t, task)
  elseif command then
    return lanes.push(t, task, command)
  end
  tasks.save(ctx, task, tasks.QUEUED)
  push_in_order(t, task)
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
function lanes.pop(ctx, t, name, command)
  if #name > 1 and is_of_strands(name) then
    local s = strands.first_in(ctx, t, name)
    return s and route.take(ctx, s, command == 'RPOP')
  end
  local lane, element = t.lanes[name], call(command, keys.lane(t.q.key, t.id, name))
  local task = element and task_at(ctx, t, name, element)
  if task then
    count_out(t, lane, task)
  elseif element then
    forget_gap(t, lane)
  end
  lanes.reread_head(ctx, t, name)
  return task or nil
end

-- Takes a queued task out of its plain lane. The caller must end it, and then call `reread_head`.
function lanes.remove(t, task)
  local lane, key, element = t.lanes[task.lane], keys.lane(t.q.key, t.id, task.lane), element_of(task)
  if not lane then
    return -- Redis has evicted the tenant's record.
  end
  count_out(t, lane, task)
  if call('LPOS', key, element, 'MAXLEN', NEAR) then
    call('LREM', key, '1', element)
  elseif call('LPOS', key, element, 'RANK', '-1', 'MAXLEN', NEAR) then
    call('LREM', key, '-1', element)
  else
    lane.gaps = lane.gaps + 1
    adjust(t, 'gaps', 1)
  end
end

-- The first tasks of a lane, which stay there.
function lanes.first_tasks(ctx, t, name, most)
  if is_of_strands(name) then
    return strands.first_tasks(ctx, t, name, most)
  end
  local found = {}
  for _, element in ipairs(call('LRANGE', keys.lane(t.q.key, t.id, name), 0, most - 1)) do
    found[#found + 1] = task_at(ctx, t, name, element)
  end
  return found
end

return lanes
