-- A batch's record, and the items of one that is a fan-out.
-- Each item has a status, a letter that is set once and followed by the value:
--   r running   o ok   f failed   t timed out   n never started
--@include arrivals

local BATCHES = P .. 'batches'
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
