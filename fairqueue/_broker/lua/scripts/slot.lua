-- An `fq.slot` caller at a resource. A caller is named process.number.
-- Arguments: resource, and one of
--   'enter', caller    take a slot, or a place in the waiting room; repeat it to keep that place
--   'renew', callers
--   'leave', caller, outcome, microseconds held, holders at its start, pause
-- 'enter' returns {'in', holders}, {'wait', milliseconds until it should ask again} or {'full', 0}.
local keys = require('call.keys')
local util = require('call.util')
local offers = require('resources.offers')
local releases = require('resources.releases')
local resources = require('resources.resource')
local liveness = require('upkeep.liveness')
local reaping = require('upkeep.reaping')

local call, int = redis.call, util.int

local ALIVE_MS = 5000

local function give_up_place(ctx, r, caller)
  call('ZREM', keys.resource(ctx, r.name, 'waiting'), caller)
  call('ZREM', keys.resource(ctx, r.name, 'alive'), caller)
end

local function enter(ctx, r, caller)
  local waiting = keys.resource(ctx, r.name, 'waiting')
  if not call('ZSCORE', r.holders, caller) then
    r.state.arrivals = (r.state.arrivals or 0) % 1e12 + 1
    call('ZADD', waiting, 'NX', int(r.state.arrivals), caller)
    call('ZADD', keys.resource(ctx, r.name, 'alive'), int(ctx.now + ALIVE_MS), caller)
    offers.join_line(r, offers.CALLERS)
  end
  local _, again_at = offers.offer(ctx, r)
  if call('ZSCORE', r.holders, caller) then
    resources.hold(ctx, r, caller, ctx.rules.lease)
    return { 'in', r.in_use }
  elseif call('ZRANK', waiting, caller) >= r.rules.max_waiting then
    give_up_place(ctx, r, caller)
    return { 'full', 0 }
  end
  r.state.full_at = ctx.now
  local wait = again_at > 0 and math.max(1, again_at - ctx.now) or 1000
  return { 'wait', math.ceil(math.min(1000, ctx.rules.lease / 4, wait)) }
end

local function leave(ctx, r, args)
  local caller, took_us = args[3], tonumber(args[5])
  give_up_place(ctx, r, caller)
  if call('ZSCORE', r.holders, caller) then
    releases.release(ctx, r, caller, {
      outcome = args[4], started = ctx.now - math.floor(took_us / 1000), took_us = took_us,
      in_flight = tonumber(args[6]), pause = tonumber(args[7]),
    })
  end
end

local function forget_the_silent(ctx, r)
  local alive, waiters = liveness.observe(ctx), keys.resource(ctx, r.name, 'alive')
  if alive.was_set_back then
    util.pull_back(waiters, ctx.now + ALIVE_MS)
  end
  for _, caller in ipairs(util.members_up_to(waiters, ctx.now, 20)) do
    give_up_place(ctx, r, caller)
  end
  reaping.reap_holders(ctx, r.name, alive)
end

return function(ctx, args)
  local r, action, reply = resources.load(ctx, args[1]), args[2], nil
  if not r then
    return { 'in', 0 }
  elseif action == 'leave' then
    leave(ctx, r, args)
  elseif action == 'renew' then
    for at = 3, #args do
      call('ZADD', r.holders, 'XX', int(ctx.now + ctx.rules.lease), args[at])
    end
    forget_the_silent(ctx, r)
  else
    forget_the_silent(ctx, r)
    reply = enter(ctx, r, args[3])
  end
  offers.save_resources(ctx)
  return reply
end
