-- A worker's regular call. It shows that the worker is alive, reaps the leases of any that is not, and
-- sweeps those of its queues that are due for it.
-- Arguments
--   worker, held         its id, and how many leases it knows that it holds
--   info, old_info       what it says of itself (JSON), and what that replaces or ''
--   lasts                how long it is listed for
--   queues, insisted     its queues, and those to sweep even if they are not due; each joined by spaces
--   subscription         as `fetch` takes it, or ''
-- Returns {milliseconds until the next sweep is needed (-1: no sooner than usual),
--          how many workers there are,
--          some queues that have reports,
--          the latest task of each queue that it swept, as `upkeep/sweeping.lua` gives it,
--          the numbers of all its leases, if there are more than it knows of}.
local keys = require('call.keys')
local util = require('call.util')
local mail = require('records.mail')
local queues = require('records.queue')
local senders = require('records.sender')
local usage = require('records.usage')
local workers = require('records.worker')
local serving = require('flow.serving')
local commit = require('life.commit')
local dropping = require('life.dropping')
local groups = require('life.groups')
local trace = require('life.trace')
local copies = require('upkeep.copies')
local liveness = require('upkeep.liveness')
local reaping = require('upkeep.reaping')
local repair = require('upkeep.repair')
local subscriptions = require('upkeep.subscriptions')
local sweeping = require('upkeep.sweeping')

local call, int, earlier = redis.call, util.int, util.earlier

local SHARED_WORK_EVERY_MS = 500
-- In a larger fleet, a worker that comes just after another only checks in.
local LARGE_FLEET = 50

local function words_of(text)
  local words = {}
  for word in string.gmatch(text, '%S+') do
    words[#words + 1] = word
  end
  return words
end

-- Returns the worker's lease numbers if it has more than it knows of: a fetch's reply was lost.
local function check_in(ctx, id, held)
  local key = keys.leases(ctx, id)
  local leases = call('HLEN', key) - 1
  if leases >= 0 then
    workers.extend(ctx, id) -- Its fence must last, and so must the leases of a fetch that is on its way.
  end
  return leases > held and call('HKEYS', key) or {}
end

-- What belongs to no queue is done by whichever worker comes first. Returns true if there is more now.
local function do_shared_work(ctx, alive, insists)
  local due = tonumber(call('HGET', ctx.keys.meta, '2:shared_work_due')) or 0
  if ctx.now < due and not insists and not util.is_from_the_future(ctx, due) then
    return false
  end
  call('ZREMRANGEBYSCORE', ctx.keys.workers, '-inf', int(ctx.now))
  if alive.was_set_back then
    call('ZREMRANGEBYSCORE', ctx.keys.workers, int(ctx.now + 60000), '+inf')
  end
  repair.shared(ctx)
  trace.look_for_listener(ctx)
  local has_more = copies.sweep(ctx, alive)
  has_more = senders.forget_old(ctx) or has_more
  has_more = dropping.forget_old_revokes(ctx, 200) or has_more
  has_more = usage.forget_old(ctx) or has_more
  has_more = subscriptions.forget_unused(ctx) or has_more
  has_more = sweeping.tidy_abandoned(ctx) or has_more
  has_more = sweeping.forget_unused(ctx) or has_more
  due = has_more and ctx.now or ctx.now + SHARED_WORK_EVERY_MS
  call('HSET', ctx.keys.meta, '2:shared_work_due', int(due))
  return has_more
end

-- Returns when the next group needs a step, or 0.
local function take_due_group(ctx)
  local id, due = util.first(ctx.keys.groups)
  if id and due <= ctx.now and not groups.load(ctx, id) then
    groups.delete(ctx, id) -- Redis has evicted its record.
  end
  return due or 0
end

return function(ctx, args)
  local info, old_info = args[3], args[4]
  local subscription, length = subscriptions.parse(args[8])
  local own, insisted = words_of(args[6]), words_of(args[7])
  if old_info ~= '' then
    call('ZREM', ctx.keys.workers, old_info)
  end
  call('ZADD', ctx.keys.workers, int(ctx.now + args[5]), info)
  if subscription then
    subscriptions.keep(ctx, subscription)
    subscriptions.check(ctx, subscription, length)
  end
  local lease_numbers = check_in(ctx, args[1], tonumber(args[2]))

  local worker_count = call('ZCARD', ctx.keys.workers)
  if worker_count > LARGE_FLEET and not insisted[1] and liveness.has_just_been_observed(ctx)
    and not sweeping.due_among(ctx, own)[1] then
    return { -1, worker_count, call('SRANDMEMBER', ctx.keys.reporting, '100'), {}, lease_numbers }
  end

  local alive = liveness.observe(ctx)
  local has_more = alive.was_set_back and util.pull_back(ctx.keys.lease_times, ctx.now + ctx.rules.lease)
  if alive.was_set_back then
    groups.hasten(ctx)
    mail.hasten(ctx)
  end
  local again_at = alive.may_reap and reaping.reap_workers(ctx) or 0
  local has_reaped = alive.may_reap and ctx.budget > 0
  again_at = earlier(again_at, take_due_group(ctx))

  serving.catch_up(ctx)
  for _, name in ipairs(insisted) do
    sweeping.insist_on(ctx, name)
  end
  local looked_for = own[math.floor(ctx.now / 1000) % math.max(1, #own) + 1]
  if looked_for and not call('ZSCORE', ctx.keys.busy, looked_for) then
    sweeping.insist_on(ctx, looked_for)
  end
  local oldest = {}
  for _, name in ipairs(sweeping.due_among(ctx, own)) do
    if ctx.budget > 0 then
      local is_unfinished, latest = sweeping.sweep(ctx, queues.load(ctx, name), has_reaped)
      oldest[#oldest + 1] = latest
      has_more = has_more or is_unfinished
    end
  end
  has_more = ctx.budget <= 0 or do_shared_work(ctx, alive, insisted[1]) or has_more

  if commit.save_all(ctx) or has_more or ctx.resource_timer > 0 and ctx.resource_timer <= ctx.now then
    again_at = ctx.now
  end
  return {
    again_at > 0 and math.max(0, again_at - ctx.now) or -1, call('ZCARD', ctx.keys.workers),
    call('SRANDMEMBER', ctx.keys.reporting, '100'), oldest, lease_numbers,
  }
end
