-- `ordered_by` and `unique_by` keys, across a move.
--
-- A task leaves only when no other task here has one of its keys. The key then belongs to `tasks.MOVED`,
-- so those behind it can leave in turn, and cannot start here even if the move is killed. The set
-- `moved-keys` lists such keys, until the move ends. Their locks (`flow/locks.lua`) also have
--   last_seq   the highest `seq` among the tasks that have left
--   returned   how many a move back has put ahead of those that stayed
local tasks = require('records.task')
local tenants = require('records.tenant')
local locks = require('flow.locks')
local route = require('flow.route')
local strands = require('flow.strands')

local call, MOVED = redis.call, tasks.MOVED

local held_keys = {}

local function has_strand(ctx, lock)
  for queue in pairs(lock.state.queues or {}) do
    local t = tenants.owner_of(ctx, { queue = queue, tenant = lock.tenant })
    if strands.load(ctx, t, lock.name).state.size > 0 then
      return true
    end
  end
end

local function is_first(state, task)
  return state.owner == task.ref or state.owner == MOVED and state.heirs and state.heirs[1] == task.ref
end

function held_keys.may_leave(ctx, task)
  for _, id in ipairs(locks.ids_of(task)) do
    local lock = locks.load(ctx, id)
    local state = lock.state
    local is_behind = state.owner and state.owner ~= MOVED or state.heirs
      or task.state == tasks.SCHEDULED and has_strand(ctx, lock)
    if is_behind and not is_first(state, task) then
      return false
    end
  end
  return true
end

-- For a task that has to run here. The caller frees its key once the other store is done with that.
function held_keys.note_wanted(ctx, task)
  local id = locks.id_of(task, task.stage)
  if id and locks.load(ctx, id).state.owner == MOVED then
    ctx.wanted_keys[id] = true
  end
end

-- The task whose key a queued one waits for, if that is still here.
function held_keys.owner_ahead_of(ctx, task)
  local id = locks.id_of(task, task.stage)
  local ref = id and locks.load(ctx, id).state.owner
  return ref and ref ~= MOVED and tasks.load(ctx, ref)
end

-- For a task that leaves. Notes in its head whether it `owns` its keys, and since when calls merge into it.
function held_keys.hold(ctx, task, head)
  for at, id in ipairs(locks.ids_of(task)) do
    local lock = locks.load(ctx, id)
    local state = lock.state
    if at == 1 and is_first(state, task) then
      head.owns = true
    end
    if state.mergeable == task.ref then
      head.first_at = state.first_at
    end
    state.owner, state.last_seq = MOVED, math.max(task.seq, state.last_seq or 0)
    route.free_keys(ctx, { id }, task.ref)
    call('SADD', ctx.keys.moved_keys, id)
  end
end

-- The `seq` that puts a task which comes back ahead of those that stayed behind its key, if it needs one.
function held_keys.seq_on_return(ctx, task)
  local id = locks.id_of(task, tasks.AT_ORDER)
  local state = id and locks.load(ctx, id).state
  if state and state.owner == MOVED and (state.returned or 0) < state.last_seq then
    state.returned = (state.returned or 0) + 1
    return state.returned
  end
end

-- For a stored task that has arrived. A scheduled owner, such as a retry, has its keys again, or is next.
function held_keys.restore(ctx, task, head, skew)
  local is_owner = head.owns and head.at
  for _, id in ipairs(is_owner and locks.ids_of(task) or {}) do
    local state = locks.load(ctx, id).state
    if state.owner then
      state.heirs = state.heirs or {}
      table.insert(state.heirs, task.ref)
      break -- It must not own a later key while it waits for this one.
    end
    state.owner, state.was_put_off = task.ref, true
  end
  local state = head.first_at and locks.load(ctx, locks.id_of(task, tasks.AT_UNIQUE)).state
  if state and not state.mergeable then
    state.mergeable, state.first_at = task.ref, head.first_at + skew
  end
end

function held_keys.free(ctx, id)
  local state = locks.load(ctx, id).state
  state.last_seq, state.returned = nil, nil
  route.free_keys(ctx, { id }, MOVED)
  call('SREM', ctx.keys.moved_keys, id)
end

-- Frees some of the keys. Returns true if there may be more.
function held_keys.release(ctx)
  while ctx.budget > 0 do
    local id = call('SPOP', ctx.keys.moved_keys)
    if not id then
      return false
    end
    held_keys.free(ctx, id)
  end
  return true
end

return held_keys
