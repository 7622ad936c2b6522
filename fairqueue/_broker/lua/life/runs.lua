-- A fan-out's run and its items. `life/groups.lua` lets the items in.
--
-- A run's state is JSON:
--   total, width, barrier, deadline, queue   as the producer gave them
--   group            the group that holds the items which have not been let in
--   left             0, except in a run of layout 1, where it is the items that have not been let in
--   active           items that have been let in and have not ended
--   running, settled, and a count under each status
--   cancelled, done
--   part             if it is one shard's part of a run (`life/whole_runs.lua`): the `lead`'s shard, how many
--                    items it is `allowed` and has `let_in`, the `news` that it last sent and when
--                    (`told_at`), and `closed`
-- Each item has a status, a letter that is set once and followed by the value:
--   r running   o ok   f failed   t timed out   n never started
local keys = require('call.keys')
local util = require('call.util')
local mail = require('records.mail')
local queues = require('records.queue')
local reports = require('life.reports')

local call = redis.call

local KEPT_MS = 86400000
local SOONEST_CHECK_MS, LATEST_CHECK_MS = 5000, 60000

local runs = {}

function runs.create(ctx, id, state)
  state.left, state.active, state.running, state.settled = 0, 0, 0, 0
  ctx.runs = ctx.runs or {}
  ctx.runs[id] = { id = id, state = state }
end

-- False if there is no such run.
function runs.load(ctx, id)
  ctx.runs = ctx.runs or {}
  if ctx.runs[id] == nil then
    local stored = call('GET', keys.run(ctx, id))
    ctx.runs[id] = stored and { id = id, state = cjson.decode(stored) }
  end
  return ctx.runs[id]
end

function runs.of_item(ctx, item)
  local id, position = string.match(item, '^(.+)/(%d+)$')
  return runs.load(ctx, id), position
end

-- Why no further item may start: 'revoked', 'expired' or nil.
function runs.stop_reason(ctx, state)
  if state.cancelled then
    return 'revoked'
  elseif state.deadline and ctx.now > state.deadline then
    return 'expired'
  end
end

-- Whether the width lets another item in, with `left` still outside. A barrier lets them in by waves.
function runs.has_room(state, left)
  if state.part then
    return state.total - left < state.part.allowed
  elseif state.barrier then
    return state.active == 0 or (state.total - left) % state.width > 0
  end
  return state.active < state.width
end

function runs.settle(ctx, run, position, result)
  local state, key = run.state, keys.run(ctx, run.id, 'items')
  local before = call('HGET', key, position)
  if state.done or before and before ~= 'r' then
    return
  end
  local status = string.sub(result, 1, 1)
  if before then
    state.running = state.running - 1
  end
  if status == 'n' and before then
    status, result = 'f', 'f'
  end
  state[status] = (state[status] or 0) + 1
  state.settled = state.settled + 1
  call('HSET', key, position, result)
end

-- A retry is published before the first try ends, so an item lasts while any message of it does.
function runs.hold_item(ctx, item)
  local run, position = runs.of_item(ctx, item)
  if run and call('HINCRBY', keys.run(ctx, run.id, 'live'), position, 1) == 1 then
    run.state.active = run.state.active + 1
  end
end

function runs.release_item(ctx, item, result)
  local run, position = runs.of_item(ctx, item)
  local live = run and keys.run(ctx, run.id, 'live')
  if run and call('HINCRBY', live, position, -1) <= 0 then
    call('HDEL', live, position)
    run.state.active = math.max(0, run.state.active - 1)
    runs.settle(ctx, run, position, result)
  end
end

-- Marks the item as started, or says why it must not start.
function runs.start_item(ctx, item)
  local run, position = runs.of_item(ctx, item)
  if not run or run.state.done then
    return 'revoked'
  end
  local key = keys.run(ctx, run.id, 'items')
  if call('HEXISTS', key, position) == 0 then
    local reason = runs.stop_reason(ctx, run.state)
    if reason then
      return reason
    end
    call('HSET', key, position, 'r')
    run.state.running = run.state.running + 1
  end
end

function runs.announce_end(ctx, id, queue)
  call('RPUSH', keys.run(ctx, id, 'done'), 1)
  if call('EXISTS', keys.run(ctx, id, 'then')) == 1 then
    reports.add(ctx, queues.load(ctx, queue), 'then', id)
  end
end

function runs.finish_if_over(ctx, run)
  local state = run.state
  if state.done or state.running > 0 or state.settled < state.total and not runs.stop_reason(ctx, state) then
    return
  end
  state.done = true
  if not state.part then
    runs.announce_end(ctx, run.id, state.queue)
  end
end

function runs.let_expire(ctx, id, key_parts)
  for _, part in ipairs(key_parts) do
    call('PEXPIRE', keys.run(ctx, id, part), util.lifetime(ctx, KEPT_MS))
  end
end

-- `news` is the last three arguments of `scripts/hear_news.lua`.
function runs.post_news(ctx, id, lead, news, queue)
  mail.post(ctx, 'run-news ' .. id .. ' ' .. lead .. ' ' .. news, queue)
end

-- A failover can undo a letter that has arrived. So a part that stays as it is compares itself with the
-- whole, less and less often.
local function plan_check(ctx, run)
  local part = run.state.part
  local letter = 'run-check ' .. run.id .. ' ' .. part.lead
  if part.closed then
    mail.withdraw(ctx, letter)
  else
    part.told_at = part.told_at or ctx.now
    mail.post(ctx, letter, nil, math.min(LATEST_CHECK_MS, math.max(SOONEST_CHECK_MS, ctx.now - part.told_at)))
  end
end

local function tell_lead(ctx, run)
  local state, part = run.state, run.state.part
  local news = string.format('%d %d %d', math.max(0, part.let_in - state.active), state.done and 1 or 0,
    state.cancelled and 1 or 0)
  local is_new = not part.closed and news ~= (part.news or '0 0 0')
  if is_new then
    part.news, part.told_at = news, ctx.now
  end
  if is_new or run.repeats_news then
    runs.post_news(ctx, run.id, part.lead, news, state.queue)
  end
  if is_new or run.is_checked or part.closed or not part.told_at then
    plan_check(ctx, run)
  end
end

function runs.save(ctx, run)
  runs.finish_if_over(ctx, run)
  local state = run.state
  local is_awaited = state.part and not state.part.closed
  if state.part then
    tell_lead(ctx, run)
  end
  call('SET', keys.run(ctx, run.id), cjson.encode(state))
  -- A run with a `then` is kept until that has been sent.
  if state.done and state.left == 0 and not is_awaited
    and call('EXISTS', keys.run(ctx, run.id, 'then')) == 0 then
    runs.let_expire(ctx, run.id, { false, 'items', 'live', 'done' })
  end
end

return runs
