-- A worker with many queues does not name them in each fetch. It stores the list once, as a subscription
-- that all workers with that list share, and its fetches then cost the same however long the list is.
--   queues  the names, in order
--   ready   those that may have a task to start. `records/wake.lua` adds them, scored by their position.
--           Unless the order is strict, one that is served goes to the back.
--   later   those that have nothing now, by the time at which they may
--   wake    the token that its idle workers block on
-- The hash `watchers` has, for each queue, 'id:position' of each subscription to it.
local keys = require('call.keys')
local util = require('call.util')
local wake = require('records.wake')

local call = redis.call

local UNUSED_MS, MOST_VISITS = 600000, 16

local subscriptions = {}

-- The id and the length in '*id:length', or nil if the text is not that.
function subscriptions.parse(reference)
  local id, length = string.match(reference, '^%*(%w+):(%d+)')
  return id, id and tonumber(length)
end

function subscriptions.keep(ctx, id)
  call('ZADD', ctx.keys.subscriptions, util.int(ctx.now), id)
end

function subscriptions.length(ctx, id)
  return call('LLEN', keys.subscription(ctx, id, 'queues'))
end

local function set_watcher(ctx, id, name, position)
  local watchers = string.gsub(call('HGET', ctx.keys.watchers, name) or '', id .. ':%d+ ', '')
  if position then
    watchers = string.format('%s%s:%d ', watchers, id, position)
  end
  if watchers == '' then
    call('HDEL', ctx.keys.watchers, name)
  else
    call('HSET', ctx.keys.watchers, name, watchers)
  end
end

function subscriptions.add_queue(ctx, id, name)
  local position = call('RPUSH', keys.subscription(ctx, id, 'queues'), name)
  set_watcher(ctx, id, name, position)
  if call('ZSCORE', ctx.keys.busy, name) then
    call('ZADD', keys.subscription(ctx, id, 'ready'), position, name)
  end
end

local function position_of(ctx, id, name)
  return string.match(call('HGET', ctx.keys.watchers, name) or '', id .. ':(%d+) ')
end

-- The queues that a fetch for this many slots should look at, and whether more are ready.
function subscriptions.next_queues(ctx, id, free)
  local ready, later = keys.subscription(ctx, id, 'ready'), keys.subscription(ctx, id, 'later')
  for _, name in ipairs(util.members_up_to(later, ctx.now, MOST_VISITS)) do
    call('ZREM', later, name)
    call('ZADD', ready, 'NX', position_of(ctx, id, name) or '0', name)
  end
  local most = math.min(free, MOST_VISITS)
  local names = call('ZRANGE', ready, '0', util.int(most))
  local has_more = #names > most
  names[most + 1] = nil
  return names, has_more
end

-- After a fetch has looked at the queue. `again_at` is when time alone could give it work, or 0.
function subscriptions.note_visit(ctx, id, q, again_at, is_strict)
  local ready = keys.subscription(ctx, id, 'ready')
  if q.is_dry then
    call('ZREM', ready, q.name)
    if again_at > 0 then
      call('ZADD', keys.subscription(ctx, id, 'later'), util.int(again_at), q.name)
    end
  elseif not is_strict then
    call('ZADD', ready, util.int(ctx.now_us), q.name)
  end
end

-- When its workers should fetch again, or 0. A worker that is now full hands that to an idle one.
function subscriptions.finish_fetch(ctx, id, has_more, is_full)
  local again_at = has_more and ctx.now or util.first_score(keys.subscription(ctx, id, 'later'))
  if is_full and again_at > 0 then
    wake.subscription(ctx, id)
  end
  return is_full and 0 or again_at
end

-- Redis may have lost or forgotten some of it. Only a fetch stores it again, so a worker is woken.
function subscriptions.check(ctx, id, length)
  local key = keys.subscription(ctx, id, 'queues')
  local name = call('LINDEX', key, '0')
  if name and not position_of(ctx, id, name) then
    call('UNLINK', key)
  end
  if subscriptions.length(ctx, id) ~= length then
    wake.subscription(ctx, id)
  end
  util.pull_back(keys.subscription(ctx, id, 'ready'), ctx.now_us) -- The clock may have been set back.
end

-- Removes part of one that no worker has used lately. Returns true if there was one.
function subscriptions.forget_unused(ctx)
  local id = util.members_up_to(ctx.keys.subscriptions, ctx.now - UNUSED_MS, 1)[1]
  if not id then
    return false
  end
  for _ = 1, 100 do
    local name = call('RPOP', keys.subscription(ctx, id, 'queues'))
    if not name then
      call('UNLINK', keys.subscription(ctx, id, 'ready'), keys.subscription(ctx, id, 'later'),
        keys.subscription(ctx, id, 'wake'))
      call('ZREM', ctx.keys.subscriptions, id)
      break
    end
    set_watcher(ctx, id, name, nil)
  end
  if call('EXISTS', ctx.keys.subscriptions) == 0 then
    call('HDEL', ctx.keys.meta, '2:subscriptions')
  end
  return true
end

return subscriptions
