-- A task's record, in the hash `tasks`. `tasks.py` packs and parses the same forms.
--
-- Its field there is the task's `ref`: its id, or `id#n` while another task has that id, as the first
-- try of a retry has. The set `copies:ID` lists those, so the hash is also the index by id.
-- Lanes, the schedule, leases and reports hold only the ref.
--
-- A record is a head, which the scheduler changes, and a tail, which the producer packed.
-- The tail ends with the payload if that is small. Otherwise it ends with the part of the payload that
-- outlives a revoke, and the rest, the overflow, is in the hash `payloads`.
local keys = require('call.keys')
local packing = require('call.packing')
local util = require('call.util')

local call, pack, unpack, sub = redis.call, packing.pack, packing.unpack, string.sub
local split_owner = util.split_owner

local tasks = {
  QUEUED = 1, SCHEDULED = 2, RUNNING = 3,
  -- It has ended, and the result backend has not been told. It still counts toward the bounds.
  UNREPORTED = 4,
  -- The same, but it has dropped its arguments and counts no more.
  EMPTIED = 5,
  -- The stages of a queued task in `flow/route.lua`. One that has none is in a plain lane.
  AT_ORDER = 1, AT_UNIQUE = 2, AT_RESOURCES = 3,
  -- The priority of a task that has been bumped. It sorts before every other.
  BUMPED = '.',
  -- The ref of a key's owner that has gone to another store. It reads as a task that still waits.
  MOVED = '>',
}

-- state, flags, tries, due, seq, deadline, lane
-- `flags` adds 1 if its rate is charged at its start, 2 if a worker has had it before, and 4 for
-- each of its `stage`. `lane` is a priority digit or `BUMPED`, '!' for a suspect, and its resources joined by
-- '+'. `tries` counts its losses, and `seq` its arrival in the queue.
local HEAD = '<BBHddds'
-- cost, kept, overflow_size, queue, owner, item, name, extra
-- The owner is its tenant, or 'tenant/member'.
-- `kept` is how many bytes of the payload a report needs, or 0 for all. `item` is '', or 'run/index' in
-- a fan-out. `extra` is '', or JSON with the fields that few tasks have. `limits/charges.lua`
-- explains one of them, `billing`. The others are the task's `flow`:
--   keys, tokens             by resource. A key of '' is the shared copy.
--   order, unique            its keys, or '' for none
--   is_retry, merges         it goes before the others of its key; later calls may be merged into it
--   debounce, max_debounce
--   pushbacks, paid          how often it has been pushed back; see `life/merging.lua`
local TAIL = '<dHIsssss'
local RECORD = HEAD .. sub(TAIL, 2)
-- What a producer puts before the tail: eta, deadline, inherited deadline, importance, id, lane.
-- The inherited deadline is on the clock of Redis, and the other two times on the producer's.
local REQUEST_FRONT = '<dddBss'
local REQUEST = REQUEST_FRONT .. sub(TAIL, 2)
-- The bytes of a head and of a request's front, without their text.
local HEAD_SIZE, REQUEST_SIZE = 29, 27
local MOST_INLINE = 1024

-- Returns the `flow` and the `billing`, each of which may be false.
local function parse_extra(extra)
  local flow = extra ~= '' and cjson.decode(extra)
  local billing = flow and flow.billing or false
  if billing then
    flow.billing = nil
    return next(flow) ~= nil and flow, billing
  end
  return flow, false
end

local function pack_extra(task)
  local fields = task.flow or task.billing and {}
  if not fields then
    return ''
  end
  fields.billing = task.billing or nil
  local extra = cjson.encode(fields)
  fields.billing = nil
  return extra
end

-- A producer's request as a task that is not stored yet. `skew` is Redis's clock less the producer's.
function tasks.from_request(ctx, request, overflow, skew)
  local eta, deadline, inherited, importance, id, lane, cost, kept, overflow_size, queue, owner, item, name,
    extra = unpack(REQUEST, request)
  local flow, billing = parse_extra(extra)
  local tenant, member = split_owner(owner)
  local earliest = ctx.now + (flow and flow.debounce or 0)
  if deadline > 0 then
    deadline = math.max(1, deadline + skew)
  end
  if inherited > 0 and (deadline == 0 or inherited < deadline) then
    deadline = inherited
  end
  local tail = sub(request, REQUEST_SIZE + #id + #lane + 1)
  return {
    id = id, queue = queue, tenant = tenant, lane = lane, name = name, item = item ~= '' and item,
    due = eta > 0 and math.max(earliest, eta + skew) or earliest, deadline = deadline, seq = 0, tries = 0,
    cost = cost, importance = importance, is_deferred = false, is_redelivered = false,
    tail = tail, kept = kept, overflow = overflow, overflow_size = overflow_size,
    size = #tail + overflow_size, ref = false, state = false, flow = flow, billing = billing, member = member,
  }
end

-- Of a request: eta, deadline, inherited deadline, id, lane, cost, queue, owner, and its tail.
-- Nothing if it is an item, or has resources or any `extra`.
function tasks.read_plain_request(request)
  local eta, deadline, inherited, _, id, lane, tail_at = unpack(REQUEST_FRONT, request)
  local cost, _, _, queue, owner, item, _, extra = unpack(TAIL, request, tail_at)
  if item == '' and extra == '' and #lane == 1 then
    return eta, deadline, inherited, id, lane, cost, queue, owner, sub(request, tail_at)
  end
end

-- Stores a request as a task that is queued from now on. Returns false if its id is in use.
function tasks.create_queued(ctx, id, lane, seq, deadline, tail, overflow)
  local record = pack(HEAD, tasks.QUEUED, 0, 0, ctx.now, seq, deadline, lane) .. tail
  if call('HSETNX', ctx.keys.tasks, id, record) == 0 then
    return false
  elseif overflow ~= '' then
    call('HSET', ctx.keys.payloads, id, overflow)
  end
  return true
end

local function pack_tail(task, inline)
  task.tail = pack(TAIL, task.cost, task.kept, task.overflow_size, task.queue, util.owner_of(task),
    task.item or '', task.name, pack_extra(task)) .. inline
  task.size = #task.tail + task.overflow_size
end

local function inline_of(task)
  return sub(task.tail, (select(-1, unpack(TAIL, task.tail))))
end

-- After a change to its cost, `flow` or `billing`. That changes its size, so no tenant may be counting it.
function tasks.repack_tail(task)
  pack_tail(task, inline_of(task))
end

-- Gives a stored task the payload of a new one, in the same way.
function tasks.take_payload(ctx, task, new)
  if new.overflow_size > 0 then
    call('HSET', ctx.keys.payloads, task.ref, new.overflow)
  elseif task.overflow_size > 0 then
    call('HDEL', ctx.keys.payloads, task.ref)
  end
  task.kept, task.overflow_size = new.kept, new.overflow_size
  pack_tail(task, inline_of(new))
end

-- Gives a task that is not stored yet, and came in another form, its tail.
function tasks.set_payload(task, payload)
  local is_small = #payload <= MOST_INLINE
  task.kept, task.overflow = 0, is_small and '' or payload
  task.overflow_size = #task.overflow
  pack_tail(task, is_small and payload or '')
end

function tasks.flags_of(task)
  return (task.is_deferred and 1 or 0) + (task.is_redelivered and 2 or 0)
end

function tasks.set_flags(task, flags)
  task.is_deferred, task.is_redelivered = flags % 2 == 1, flags % 4 >= 2
  task.stage = flags >= 4 and math.floor(flags / 4)
end

function tasks.parse(ref, record)
  local state, flags, tries, due, seq, deadline, lane, cost, kept, overflow_size, queue, owner, item, name,
    extra = unpack(RECORD, record)
  local tenant, member = split_owner(owner)
  local tail = sub(record, HEAD_SIZE + #lane + 1)
  local task = {
    ref = ref, state = state, queue = queue, tenant = tenant, lane = lane, name = name,
    due = due, deadline = deadline, seq = seq, tries = tries, cost = cost,
    tail = tail, kept = kept, overflow_size = overflow_size, size = #tail + overflow_size,
  }
  -- A table of more than 16 fields takes twice the memory, and most tasks have none of these.
  if member then
    task.member = member
  end
  if flags > 0 or item ~= '' or extra ~= '' then
    task.item, task.flow, task.billing = item ~= '' and item, parse_extra(extra)
    tasks.set_flags(task, flags)
  end
  return task
end

-- Nil if there is no such task.
function tasks.load(ctx, ref)
  local record = call('HGET', ctx.keys.tasks, ref)
  ctx.budget = ctx.budget - 1
  if record then
    return tasks.parse(ref, record)
  elseif ref == tasks.MOVED then
    return { ref = ref, state = tasks.SCHEDULED }
  end
end

function tasks.id_of(task)
  return task.id or string.match(task.ref, '^[^#]*')
end

function tasks.pack(task)
  local flags = tasks.flags_of(task) + 4 * (task.stage or 0)
  local tries = task.tries < 65535 and task.tries or 65535
  return pack(HEAD, task.state, flags, tries, task.due, task.seq, task.deadline, task.lane) .. task.tail
end

-- Its record, for a reader that needs none of the payload.
function tasks.pack_without_payload(task)
  local record = tasks.pack(task)
  return sub(record, 1, #record - #task.tail + select(-1, unpack(TAIL, task.tail)) - 1)
end

local function create(ctx, task, record)
  local ref, number = task.id, ctx.now_us % 1e9
  while call('HSETNX', ctx.keys.tasks, ref, record) == 0 do
    number = number + 1 + task.seq
    ref = string.format('%s#%d', task.id, number)
  end
  if ref ~= task.id then
    call('SADD', keys.copies(ctx, task.id), ref)
  end
  if task.overflow_size > 0 then
    call('HSET', ctx.keys.payloads, ref, task.overflow)
  end
  task.ref = ref
  ctx.budget = ctx.budget - 1 - task.size / 4096
end

-- Writes the task in this state, and returns its record. A new task gets its ref.
function tasks.save(ctx, task, state)
  task.state = state
  local record = tasks.pack(task)
  if task.ref then
    call('HSET', ctx.keys.tasks, task.ref, record)
  else
    create(ctx, task, record)
  end
  return record
end

function tasks.read_overflow(ctx, task)
  if task.overflow_size == 0 then
    return ''
  end
  ctx.budget = ctx.budget - task.overflow_size / 4096
  return call('HGET', ctx.keys.payloads, task.ref) or ''
end

function tasks.read_payload(ctx, task)
  return inline_of(task) .. tasks.read_overflow(ctx, task)
end

local function delete_overflow(ctx, ref, size)
  if size > 0 then
    call('HDEL', ctx.keys.payloads, ref)
    ctx.budget = ctx.budget - size / 131072
  end
end

-- Cuts the payload down to what a report needs. Returns false if a report needs all of it.
function tasks.drop_arguments(ctx, task)
  if task.kept == 0 then
    return false
  end
  if task.ref then
    delete_overflow(ctx, task.ref, task.overflow_size)
  end
  task.overflow_size = 0
  pack_tail(task, sub(inline_of(task), 1, task.kept))
  return true
end

-- Takes a task that has ended out of the list of its id's copies.
function tasks.unlist(ctx, ref)
  local mark = string.find(ref, '#', 1, true)
  if mark then
    call('SREM', keys.copies(ctx, sub(ref, 1, mark - 1)), ref)
  end
end

function tasks.delete(ctx, ref, overflow_size)
  call('HDEL', ctx.keys.tasks, ref)
  if overflow_size > 0 then
    delete_overflow(ctx, ref, overflow_size)
  end
  tasks.unlist(ctx, ref)
end

return tasks
