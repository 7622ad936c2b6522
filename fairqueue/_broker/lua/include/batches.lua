-- A batch is a list of arrivals that were admitted together and count as scheduled until they are
-- let into their lanes: a large group all at once, a fan-out `width` at a time.
--@include items

local RUN_KEPT_MS = 86400000

-- For a batch that has no record: it is over, or Redis evicted that.
local function forget_batch(id)
  if call('ZREM', BATCHES, id) == 1 then
    call('UNLINK', batch_key(id) .. ':arrivals')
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
    report(load_queue(state.queue), 'then', batch.id)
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
      -- A purge finds it here, even while only the end of an item can move it on.
      next_step = next_step or state.left > 0 and now + RUN_KEPT_MS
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
