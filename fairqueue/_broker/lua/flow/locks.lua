-- The keys of `ordered_by` and `unique_by`, each of which one task owns at a time.
--
-- A task owns its key from when it is first in line until it has ended for good, so nothing has to expire.
-- Those behind it are a strand in each of their queues. They wait while the owner runs. While it does not,
-- they are held, since the owner then stands for their age.
--
-- A lock is named 'queue:tenant:oKEY' or ':tenant:uTASK=KEY'. The last part names its strands. Its record
-- is JSON, and exists only while it names a task:
--   owner, is_running
--   was_put_off          the owner has retried or been put back, and that time is not lateness
--   heirs                the owner's retries, which come before all others
--   queues               the set of those that have a strand
--   mergeable, first_at  the task that a call merges into, and when its first call came
local util = require('call.util')
local tasks = require('records.task')
local tenants = require('records.tenant')
local strands = require('flow.strands')

local call = redis.call

local CAUSES = { o = 'order', u = 'unique' }

local locks = {}

-- The name of the task's lock at a stage, if it has one.
function locks.id_of(task, stage)
  local flow = task.flow
  if flow and stage == tasks.AT_ORDER and (flow.order or '') ~= '' then
    return task.queue .. ':' .. task.tenant .. ':o' .. flow.order
  elseif flow and stage == tasks.AT_UNIQUE and (flow.unique or '') ~= '' then
    return ':' .. task.tenant .. ':u' .. task.name .. '=' .. flow.unique
  end
end

-- In the order in which they are taken, so that no two tasks wait for each other.
function locks.ids_of(task)
  local ids = { locks.id_of(task, tasks.AT_ORDER) }
  ids[#ids + 1] = locks.id_of(task, tasks.AT_UNIQUE)
  return ids
end

function locks.id_for_strand(s)
  return (string.sub(s.name, 1, 1) == 'o' and s.t.q.name or '') .. ':' .. s.t.id .. ':' .. s.name
end

function locks.load(ctx, id)
  ctx.locks = ctx.locks or {}
  if not ctx.locks[id] then
    local stored = call('HGET', ctx.keys.locks, id)
    local tenant, name = string.match(id, ':([^:]+):(.*)$')
    local state = stored and cjson.decode(stored) or {}
    ctx.locks[id] = { tenant = tenant, name = name, stored = stored, state = state }
    ctx.budget = ctx.budget - 1
  end
  return ctx.locks[id]
end

local function strands_of(ctx, lock)
  local found, state = {}, lock.state
  for queue in pairs(state.queues or {}) do
    local s = strands.load(ctx, tenants.owner_of(ctx, { queue = queue, tenant = lock.tenant }), lock.name)
    if s.state.size > 0 then
      found[#found + 1] = s
    else
      state.queues[queue] = nil
    end
  end
  state.queues = found[1] and state.queues or nil
  return found
end

local function place(lock, s)
  strands.place(s, (lock.state.is_running and 'w:' or 'h:') .. CAUSES[string.sub(lock.name, 1, 1)])
end

-- For a strand that waits for the lock.
function locks.add_strand(lock, s)
  lock.state.queues = lock.state.queues or {}
  lock.state.queues[s.t.q.name] = true
  place(lock, s)
end

-- Its strands change lanes only at the end of the call, since the next owner often starts before that.
function locks.set_running(lock, is_running)
  local state = lock.state
  lock.has_turned, lock.ends_hold = true, is_running and state.was_put_off
  state.is_running, state.was_put_off = is_running or nil, not is_running and state.was_put_off or nil
end

-- For a stored task that has just arrived.
function locks.note_arrival(ctx, task)
  for _, id in ipairs(task.flow.is_retry and locks.ids_of(task) or {}) do
    local state = locks.load(ctx, id).state
    if not (state.is_running and tasks.id_of({ ref = state.owner }) == task.id) then
      break -- It must not own a later key while it waits for this one.
    end
    state.heirs = state.heirs or {}
    table.insert(state.heirs, task.ref)
  end
  local id = task.flow.merges and locks.id_of(task, tasks.AT_UNIQUE)
  local state = id and locks.load(ctx, id).state
  if state and not state.mergeable then
    state.mergeable, state.first_at = task.ref, ctx.now
  end
end

function locks.stop_merging(lock, ref)
  if lock.state.mergeable == ref then
    lock.state.mergeable, lock.state.first_at = nil, nil
  end
end

local function remove_heir(state, ref)
  for at, heir in ipairs(state.heirs or {}) do
    if heir == ref then
      table.remove(state.heirs, at)
      state.heirs = state.heirs[1] and state.heirs or nil
      return
    end
  end
end

local function first_behind(ctx, lock)
  local first
  for _, s in ipairs(strands_of(ctx, lock)) do
    first = first and first.state.due <= s.state.due and first or s
  end
  return first
end

-- Gives the lock to the next in line. Returns that task, out of its strand, if it was in one of the lock's.
local function pass_on(ctx, id, lock)
  local state = lock.state
  while state.heirs do
    local ref = state.heirs[1]
    local heir = tasks.load(ctx, ref)
    remove_heir(state, ref)
    if heir and heir.state <= tasks.SCHEDULED then
      state.owner, state.was_put_off = ref, true
      if heir.state == tasks.QUEUED and locks.id_of(heir, heir.stage) == id then
        strands.remove(ctx, strands.load(ctx, tenants.owner_of(ctx, heir), lock.name), heir)
        return heir
      end
      return nil
    end
  end
  local s = first_behind(ctx, lock)
  local task = s and strands.take(ctx, s)
  state.owner = task and task.ref or nil
  return task
end

-- Returns the task that owns the lock now, if that has to go on its way.
function locks.release(ctx, id, ref)
  local lock, next_task = locks.load(ctx, id), nil
  remove_heir(lock.state, ref)
  if lock.state.owner == ref then
    lock.state.owner = nil
    next_task = pass_on(ctx, id, lock)
    locks.set_running(lock, false)
  end
  return next_task
end

local function pack(state)
  return (state.owner or state.mergeable) and cjson.encode(state) or false
end

function locks.save_all(ctx)
  for _, lock in pairs(ctx.locks) do
    for _, s in ipairs(lock.has_turned and lock.state.queues and strands_of(ctx, lock) or {}) do
      s.state.since = lock.ends_hold and ctx.now or s.state.since
      place(lock, s)
    end
  end
  util.save_fields(ctx.keys.locks, ctx.locks, pack)
  ctx.locks = false
end

return locks
