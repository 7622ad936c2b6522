-- A strand is the tasks of one tenant in one queue that wait for the same thing, in order of arrival.
--
-- Only its front task stands in one of the tenant's lanes, so a strand of any length starts or stops
-- waiting in one step. Such a lane is a sorted set of strands, and its size is the tasks in all of them:
--   'P*', 'P!*'           their fronts can start, as far as is known. P is their priority, or '/' for those
--                         that have an offer which others wait behind.
--   'w:CAUSE', 'h:CAUSE'  they wait, or are held, for an 'order' or a 'unique' key or for a 'resource'
--
-- A member's strand has a name that ends in '/MEMBER'. While it can start, it is in that member's lanes.
--
-- It has a record (`records/strand.lua`), and the tasks behind its front are a sorted set.
local keys = require('call.keys')
local util = require('call.util')
local member_records = require('records.member')
local queues = require('records.queue')
local strand_records = require('records.strand')
local tasks = require('records.task')
local tenants = require('records.tenant')

local call, int, adjust = redis.call, util.int, tenants.adjust

local strands = {}

local function listing_of(s)
  local state = s.state
  if state.lane and state.size > 0 then
    local is_held = tenants.is_held_lane(state.lane)
    return {
      lane = state.lane, size = state.size, seq = state.seq, deadline = state.deadline,
      due = is_held and state.due or math.max(state.due, state.since or 0),
      entry = string.format('%013d %d %s', state.seq, state.deadline, s.name),
    }
  end
end

function strands.load(ctx, t, name)
  local id = t.q.name .. ':' .. t.id .. ':' .. name
  ctx.strands = ctx.strands or {}
  local s = ctx.strands[id]
  if not s then
    local stored = call('HGET', ctx.keys.strands, id)
    s = { id = id, name = name, t = t, stored = stored, state = strand_records.parse(stored), listed = false }
    s.member = select(2, util.split_owner(name))
    s.m = s.member and member_records.peek(ctx, t, s.member)
    s.listed, ctx.strands[id], ctx.budget = listing_of(s), s, ctx.budget - 1
  end
  return s
end

function strands.load_by_id(ctx, id)
  local queue, tenant, name = string.match(id, '^([^:]+):([^:]+):(.*)$')
  return strands.load(ctx, tenants.owner_of(ctx, { queue = queue, tenant = tenant }), name)
end

local function holder_of(s, lane)
  return s.m and tenants.line_of(lane) and s.m or s.t
end

-- From here on, a lane's holder `t` may be a member.
local function resize(t, name, lane, by)
  lane.size = lane.size + by
  adjust(member_records.touch(t), 'queued', by)
  local cause = string.match(name, '^[wh]:(.*)')
  if cause then
    queues.count(t.q, 'waiting:' .. cause, by)
  end
end

-- The sorted set is the truth. A lane's size differs from it only if Redis has evicted a key.
function strands.reread_head(t, name)
  local lane = t.lanes[name]
  local entry, due = util.first(keys.lane(t.q.key, t.id, name))
  if entry then
    local seq, deadline = string.match(entry, '^(%d+) (%d+)')
    lane.due, lane.seq, lane.deadline = due, tonumber(seq), tonumber(deadline)
    resize(t, name, lane, math.max(0, 1 - lane.size))
  else
    if lane.size > 0 then
      queues.count(t.q, 'evicted', lane.size)
    end
    resize(t, name, lane, -lane.size)
    t.lanes[name] = nil
  end
end

local function list(t, new)
  local lane = t.lanes[new.lane] or { size = 0, gaps = 0, due = math.huge }
  call('ZADD', keys.lane(t.q.key, t.id, new.lane), int(new.due), new.entry)
  if new.due < lane.due or new.due == lane.due and new.seq < lane.seq then
    lane.due, lane.seq, lane.deadline = new.due, new.seq, new.deadline
  end
  t.lanes[new.lane] = lane
  resize(t, new.lane, lane, new.size)
end

-- Brings the tenant's lanes in line with the strand's record.
local function show(s)
  local old, new = s.listed, listing_of(s)
  local t = old and holder_of(s, old.lane)
  local old_lane = old and t.lanes[old.lane]
  local was_head = old_lane and old_lane.seq == old.seq
  local is_same = old and new and new.lane == old.lane and new.entry == old.entry and new.due == old.due
  local has_moved = old and not is_same
  if has_moved then
    call('ZREM', keys.lane(t.q.key, t.id, old.lane), old.entry)
  end
  if old_lane then
    resize(t, old.lane, old_lane, -old.size)
  end
  if new then
    list(holder_of(s, new.lane), new)
  end
  if old_lane and (has_moved and was_head or old_lane.size <= 0) then
    strands.reread_head(t, old.lane)
  end
  s.listed = new
end

function strands.place(s, lane)
  if lane ~= s.state.lane then
    s.state.lane = lane
    show(s)
  end
end

local function set_front(s, task)
  local state = s.state
  state.ref, state.seq, state.due, state.deadline = task.ref, task.seq, task.due, task.deadline
  state.tokens = task.flow and task.flow.tokens
end

-- The task with this ref, unless Redis has evicted it.
local function task_of(ctx, ref, seq)
  local task = tasks.load(ctx, ref)
  return task and task.state == tasks.QUEUED and task.seq == seq and task or nil
end

-- A new strand is in no lane, and counts for nothing, until the caller has placed it.
function strands.add(ctx, s, task)
  local state = s.state
  if state.size > 0 then
    local later = task.seq < state.seq and state or task
    call('ZADD', keys.strand(ctx, s.id), int(later.seq), later.ref)
  end
  if state.size == 0 or task.seq < state.seq then
    set_front(s, task)
  end
  state.size = state.size + 1
  adjust(s.t, 'bytes', task.size)
  show(s)
end

local function advance(ctx, s)
  local state = s.state
  state.size = state.size - 1
  while state.size > 0 do
    local first = call('ZPOPMIN', keys.strand(ctx, s.id))
    local task = first[1] and task_of(ctx, first[1], tonumber(first[2]))
    if task then
      if state.size == 1 then
        state.size = 1 + call('ZCARD', keys.strand(ctx, s.id)) -- More only if Redis evicted the record.
      end
      return set_front(s, task)
    elseif first[1] and ctx.budget <= 0 then
      return set_front(s, { ref = first[1], seq = tonumber(first[2]), due = ctx.now, deadline = 0 })
    end
    local lost = first[1] and 1 or state.size
    queues.count(s.t.q, 'evicted', lost)
    state.size = state.size - lost
  end
end

function strands.remove(ctx, s, task)
  if s.state.size > 0 and s.state.ref == task.ref then
    advance(ctx, s)
  else
    s.state.size = math.max(0, s.state.size - call('ZREM', keys.strand(ctx, s.id), task.ref))
  end
  adjust(s.t, 'bytes', -task.size)
  show(s)
end

-- Takes its front task, or its last. Gives nothing if Redis has evicted that.
function strands.take(ctx, s, from_back)
  local state = s.state
  local last = from_back and call('ZRANGE', keys.strand(ctx, s.id), '-1', '-1', 'WITHSCORES') or {}
  local ref, seq = last[1] or state.ref, tonumber(last[2]) or state.seq
  local task = task_of(ctx, ref, seq)
  if not task then
    queues.count(s.t.q, 'evicted')
  end
  strands.remove(ctx, s, task or { ref = ref, size = 0 })
  return task
end

-- The strand of a lane's entry. Nil if Redis has evicted its record, and then the entry is removed.
function strands.of_entry(ctx, t, lane, entry)
  local s = entry and strands.load(ctx, t.tenant or t, string.match(entry, '%S+$'))
  if s and s.listed and s.listed.lane == lane and s.listed.entry == entry then
    return s
  elseif entry then
    call('ZREM', keys.lane(t.q.key, t.id, lane), entry)
  end
  strands.reread_head(t, lane)
end

function strands.first_in(ctx, t, lane)
  return strands.of_entry(ctx, t, lane, call('ZRANGE', keys.lane(t.q.key, t.id, lane), '0', '0')[1])
end

-- The first tasks of the first strands of a lane, which stay there.
function strands.first_tasks(ctx, t, lane, most)
  local found = {}
  for _, entry in ipairs(call('ZRANGE', keys.lane(t.q.key, t.id, lane), 0, most - 1)) do
    local s = #found < most and t.lanes[lane] and strands.of_entry(ctx, t, lane, entry)
    if s then
      found[#found + 1] = task_of(ctx, s.state.ref, s.state.seq)
      for _, ref in ipairs(call('ZRANGE', keys.strand(ctx, s.id), 0, most - #found)) do
        found[#found + 1] = tasks.load(ctx, ref)
      end
    end
  end
  return found
end

function strands.save_all(ctx)
  util.save_fields(ctx.keys.strands, ctx.strands, strand_records.pack)
  ctx.strands = false
end

return strands
