-- A tenant's waiting tasks: one list for each lane, whose head the tenant's record remembers.
--@include entries
--@include tenants

local function lane_key(t, name)
  return t.q.key .. ':lane:' .. t.id .. ':' .. name
end

local function remember_head(lane, task)
  lane.due, lane.seq, lane.deadline = task.due, task.seq, task.deadline > 0 and task.deadline or nil
end

-- The list is the truth. It differs from the record only if Redis evicted one of them.
local function reconcile(t, lane, length)
  if length ~= lane.size then
    count(t.q, 'evicted', max(0, lane.size - length))
    adjust(t, 'queued', length - lane.size)
    lane.size = length
  end
end

local function reread_head(t, name)
  local lane = t.state.lanes[name]
  local entry = lane.size > 0 and call('LINDEX', lane_key(t, name), 0)
  local task = entry and parse_entry(entry)
  if task then
    remember_head(lane, task)
  elseif not entry then
    reconcile(t, lane, 0)
    t.state.lanes[name] = nil
  end
end

-- `command` is 'RPUSH', 'LPUSH', or 'LINSERT' with the entry to go behind.
local function push(t, name, task, command, behind)
  local lane = t.state.lanes[name] or { size = 0 }
  t.state.lanes[name] = lane
  lane.size = lane.size + 1
  adjust(t, 'queued', 1)
  adjust(t, 'bytes', #task.entry)
  local key = lane_key(t, name)
  reconcile(t, lane, behind and call(command, key, 'AFTER', behind, task.entry)
    or call(command, key, task.entry))
  if command == 'LPUSH' or not lane.due then
    remember_head(lane, task)
  end
  t.q.wakes = t.q.wakes or not (t.state.paused or t.state.held_until or t.state.capped)
end

local function came_before(a, b)
  return a.due < b.due or a.due == b.due and a.seq < b.seq
end

-- Returns a task to the front of its lane, behind those that came before it and are back already.
local function push_in_order(t, name, task)
  local lane, low, behind = t.state.lanes[name], 0, nil
  local high = lane and came_before(lane, task) and min(lane.size, 256) or 0
  while low < high do
    local middle = floor((low + high) / 2)
    local other = parse_entry(call('LINDEX', lane_key(t, name), middle) or '')
    budget = budget - (other and #other.entry / 4096 or 0)
    if other and came_before(other, task) then
      low, behind = middle + 1, other.entry
    else
      high = middle
    end
  end
  push(t, name, task, behind and 'LINSERT' or 'LPUSH', behind)
end

-- Takes a task off a lane with 'LPOP' or 'RPOP'. Gives nothing if the list was evicted.
local function pop(t, name, command)
  local lane = t.state.lanes[name]
  local entry = call(command, lane_key(t, name))
  if entry then
    spend_on(entry)
    lane.size = lane.size - 1
    adjust(t, 'queued', -1)
    adjust(t, 'bytes', -#entry)
  end
  reread_head(t, name)
  if not entry then
    return nil
  end
  -- Bytes that are no entry go to a worker all the same, which sets them aside as dead.
  return parse_entry(entry) or parse_entry(now .. ' 0 0 0 0 0 - - - ' .. entry)
end

-- Puts a task in its lane, or in the queue's schedule if it is not yet due.
local function store(t, name, task)
  local queue = t.q.state
  queue.seq = queue.seq % 1e12 + 1
  task.seq = queue.seq
  repack(task)
  if task.due <= now then
    return push(t, name, task, 'RPUSH')
  end
  local member = format('%013d ', task.seq) .. parcel_of(t, name, task)
  call('ZADD', t.q.key .. ':scheduled', int(task.due), member)
  adjust(t, 'scheduled', 1)
  adjust(t, 'bytes', #task.entry)
  if not queue.next_due or task.due < queue.next_due then
    queue.next_due, t.q.wakes = task.due, true
  end
end

local function unschedule(q, member)
  local _, tenant, name, task = open_parcel(sub(member, 15))
  local t = load_tenant(q, tenant)
  call('ZREM', q.key .. ':scheduled', member)
  spend_on(member)
  adjust(t, 'scheduled', -1)
  adjust(t, 'bytes', -#task.entry)
  return t, name, task
end
