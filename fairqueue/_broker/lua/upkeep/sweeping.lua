-- The sweep of one queue, which does what no fetch would while every slot is busy.
--
-- The set `busy` has each queue that has tenants, by the time of its next sweep. The first of its workers
-- to come after that time sweeps it, so a queue is swept as often for one worker as for a thousand.
local keys = require('call.keys')
local util = require('call.util')
local history = require('records.history')
local queues = require('records.queue')
local tenants = require('records.tenant')
local clock = require('fairness.clock')
local index = require('fairness.index')
local deferred = require('upkeep.deferred')
local passes = require('upkeep.passes')
local repair = require('upkeep.repair')
local timers = require('upkeep.timers')

local call = redis.call

local EVERY_MS, ABANDONED_MS, FORGOTTEN_MS = 500, 60000, 86400000

local sweeping = {}

-- Those of a worker's queues whose sweep is due. A time too far ahead means that the clock was set back.
function sweeping.due_among(ctx, names)
  local due = {}
  for from = 1, #names, 1000 do
    local times = call('ZMSCORE', ctx.keys.busy, unpack(names, from, math.min(#names, from + 999)))
    for i, at in ipairs(times) do
      local name, time = names[from + i - 1], tonumber(at or '')
      if util.is_from_the_future(ctx, time) then
        passes.begin(ctx, queues.load(ctx, name))
        due[#due + 1] = name
      elseif time and time <= ctx.now then
        due[#due + 1] = name
      end
    end
  end
  return due
end

-- Has the queue swept at once if it has anything, even if Redis has evicted what would say so.
function sweeping.insist_on(ctx, name)
  local key = keys.queue(ctx, name)
  if call('HLEN', key) > 1 or call('EXISTS', keys.of_queue(key, 'scheduled')) == 1 then
    call('ZADD', ctx.keys.busy, 'LT', util.int(ctx.now), name)
    call('ZADD', ctx.keys.queues, 'NX', util.int(ctx.now), name)
  elseif call('ZSCORE', ctx.keys.busy, name) then
    call('ZADD', ctx.keys.busy, 'LT', util.int(ctx.now), name)
  elseif ctx.keys.shard then
    -- A shard that has been idle for a day keeps its part of the totals while the queue has a worker.
    call('ZADD', ctx.keys.queues, 'XX', util.int(ctx.now), name)
  end
end

local function plan_next(ctx, q, has_more, next_in)
  if has_more or q.changed[1] or q.next_due > 0 or call('HLEN', q.key) > 1 then
    q.is_busy = true
    call('ZADD', ctx.keys.busy, util.int(has_more and ctx.now or ctx.now + next_in), q.name)
  else
    q.is_busy = false
    call('ZREM', ctx.keys.busy, q.name)
    call('ZADD', ctx.keys.queues, util.int(ctx.now), q.name)
  end
end

-- {queue, age, tenant, the tenant's own `alert_age` or 0}: of a tenant that is past its own age if there is
-- one, and else of the oldest that goes by the queue's.
local function latest_of(ctx, q)
  local id, late_at = util.first(keys.of_queue(q.key, 'late-at'))
  local alert = id and late_at <= ctx.now and tenants.peek(ctx, q, id).extra.listed_alert
  local since = alert and late_at - alert
  if not alert then
    id, since = util.first(keys.of_queue(q.key, 'oldest'))
  end
  if not id or q.is_paused then
    return { q.name, 0, '', 0 }
  end
  return { q.name, math.max(0, ctx.now - since), id, alert or 0 }
end

-- Returns true if it has more to do now, and what `latest_of` gives.
function sweeping.sweep(ctx, q, has_reaped)
  timers.catch_up(ctx, q)
  if q.extra.pass and not q.extra.is_rebasing then
    passes.step(ctx, q)
    index.place_changed(ctx, q)
  end
  local has_more = repair.queue(ctx, q, has_reaped)
  has_more = timers.expire_heads(ctx, q) or has_more
  has_more = deferred.hold_some(ctx, q) or has_more
  clock.advance(ctx, q)
  has_more = index.forget_debtors(ctx, q, 20) or has_more
  local timer = timers.next_at(ctx, q)
  has_more = has_more or q.extra.pass ~= nil or timer > 0 and timer <= ctx.now
  -- A wake-up is lost if the worker that took it died or froze.
  q.wakes = not q.is_paused and (q.wakes or q.queued > q.held)
  plan_next(ctx, q, has_more, EVERY_MS)
  history.sample(ctx, q)
  ctx.budget = ctx.budget - 4
  return has_more, latest_of(ctx, q)
end

-- A busy queue whose workers have gone gets only what needs no policy, so that it can become idle.
-- Returns true if there may be more.
function sweeping.tidy_abandoned(ctx)
  local names = util.members_up_to(ctx.keys.busy, ctx.now - ABANDONED_MS, 10)
  for _, name in ipairs(names) do
    local q = queues.load(ctx, name)
    if ctx.budget > 0 then
      if q.queued + q.scheduled + q.running == 0 then
        timers.catch_up(ctx, q)
        clock.advance(ctx, q)
        index.forget_debtors(ctx, q, 20)
      end
      plan_next(ctx, q, false, 0)
    end
  end
  return names[1] ~= nil
end

-- Removes queues that have had no work for a day, with their totals. Returns true if there may be more.
function sweeping.forget_unused(ctx)
  local names = util.members_up_to(ctx.keys.queues, ctx.now - FORGOTTEN_MS, 20)
  for _, name in ipairs(names) do
    local is_in_this_call = ctx.queues[name] ~= nil
    local q = queues.load(ctx, name)
    local has_reports = call('SISMEMBER', ctx.keys.reporting, name) == 1
    if is_in_this_call or q.is_busy or q.is_paused or has_reports or call('HLEN', q.key) > 1 then
      call('ZADD', ctx.keys.queues, util.int(ctx.now), name)
    else
      local all = { q.key }
      for _, part in ipairs(keys.QUEUE_PARTS) do
        all[#all + 1] = keys.of_queue(q.key, part)
      end
      call('UNLINK', unpack(all))
      call('ZREM', ctx.keys.queues, name)
      ctx.queues[name] = nil
    end
  end
  return names[1] ~= nil
end

return sweeping
