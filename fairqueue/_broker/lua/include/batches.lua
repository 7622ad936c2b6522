-- A batch is a list of arrivals that were admitted together and count as scheduled until they are
-- let into their lanes: a large group all at once, a fan-out `width` at a time.
-- A fan-out's items each have a status, a letter that is set once and followed by the value:
--   r running   o ok   f failed   t timed out   n never started
--@include arrivals

local BATCHES = P .. 'batches'
local RUN_KEPT_MS = 86400000
local open_batches = {}

local function batch_key(id)
  return P .. 'batch:' .. id
end

local function load_batch(id)
  if open_batches[id] == nil then
    local stored = call('GET', batch_key(id))
    open_batches[id] = stored and { id = id, key = batch_key(id), state = decode(stored) }
  end
  return open_batches[id]
end

local function batch_of(item)
  local id, position = match(item, '^(.+)/(%d+)$')
  return load_batch(id), position
end

-- Why no further item may start: 'revoked', 'expired' or nothing.
local function stop_reason(state)
  return state.cancelled and 'revoked' or state.deadline and now > state.deadline and 'expired'
end

local function settle(batch, position, result)
  local state = batch.state
  local before = call('HGET', batch.key .. ':items', position)
  if state.done or before and before ~= 'r' then
    return
  end
  local status = sub(result, 1, 1)
  if before then
    state.running = state.running - 1
  end
  if status == 'n' and before then
    status, result = 'f', 'f'
  end
  state[status] = (state[status] or 0) + 1
  state.settled = state.settled + 1
  call('HSET', batch.key .. ':items', position, result)
end

-- A retry is published before the first try ends, so an item lasts while any message of it does.
local function hold_item(item)
  local batch, position = batch_of(item)
  if batch and call('HINCRBY', batch.key .. ':live', position, 1) == 1 then
    batch.state.active = batch.state.active + 1
  end
end

local function release_item(item, result)
  local batch, position = batch_of(item)
  if batch and call('HINCRBY', batch.key .. ':live', position, -1) <= 0 then
    call('HDEL', batch.key .. ':live', position)
    batch.state.active = max(0, batch.state.active - 1)
    settle(batch, position, result)
  end
end

-- Marks the item as started, or says why it must not start.
local function start_item(item)
  local batch, position = batch_of(item)
  if not batch or batch.state.done then
    return 'revoked'
  elseif call('HEXISTS', batch.key .. ':items', position) == 0 then
    if stop_reason(batch.state) then
      return stop_reason(batch.state)
    end
    call('HSET', batch.key .. ':items', position, 'r')
    batch.state.running = batch.state.running + 1
  end
end

local function drop(t, lane, task, outcome)
  write_off(t, lane, task, outcome)
  if task.item then
    release_item(task.item, 'n')
  end
end

local function accept(t, lane, task)
  if task.item then
    hold_item(task.item)
  end
  if not arrive(t, lane, task) and task.item then
    release_item(task.item, 'n')
  end
end

local function may_let_in(state)
  if state.left == 0 then
    return false
  elseif not state.width or stop_reason(state) then
    return true
  elseif state.barrier then
    return state.active == 0 or (state.total - state.left) % state.width > 0
  end
  return state.active < state.width
end

local function let_in_next(batch)
  local state = batch.state
  local arrival = call('LPOP', batch.key .. ':arrivals')
  if not arrival then
    state.left, state.cancelled = 0, true
    return
  end
  state.left = state.left - 1
  local t, lane, task = open_arrival(arrival, state.skew)
  adjust(t, 'scheduled', -1)
  adjust(t, 'bytes', -#arrival)
  task.deferred = is_deferring(t.id)
  if stop_reason(state) then
    repack(task)
    write_off(t, lane, task, stop_reason(state))
  else
    accept(t, lane, task)
  end
end

local function finish_run(batch)
  local state = batch.state
  if state.done or state.running > 0 or state.settled < state.total and not stop_reason(state) then
    return
  end
  state.done = true
  call('RPUSH', batch.key .. ':done', 1)
  if call('EXISTS', batch.key .. ':then') == 1 then
    report(state.queue, 'then', batch.id)
    load_queue(state.queue).has_reports = true
  end
end

-- Lets in what each batch that the script touched has room for, and writes it back.
-- Returns true if the budget ran out first.
local function save_batches()
  local unfinished = false
  for id, batch in pairs(open_batches) do
    if batch then
      local state = batch.state
      budget = max(budget, 1)
      while budget > 0 and may_let_in(state) do
        let_in_next(batch)
      end
      if state.width then
        finish_run(batch)
      end
      local next_step = may_let_in(state) and now
        or not state.done and state.deadline and now <= state.deadline and state.deadline + 1
      unfinished = unfinished or next_step == now
      if next_step then
        call('ZADD', BATCHES, int(next_step), id)
      else
        call('ZREM', BATCHES, id)
      end
      if state.width or state.left > 0 then
        call('SET', batch.key, encode(state))
      else
        call('DEL', batch.key)
      end
      -- A run with a `then` is kept until that has been sent.
      if state.done and state.left == 0 and call('EXISTS', batch.key .. ':then') == 0 then
        for _, part in ipairs({ '', ':items', ':live', ':done' }) do
          expire_in(batch.key .. part, RUN_KEPT_MS)
        end
      end
    end
  end
  return unfinished
end
