-- The waiting room of `fq.slot` callers. A caller is named 'process.number*tokens'.
-- They are served in order of arrival, and together take turns with the tasks. In the copy's state:
--   has_callers, callers_go_next, and arrivals: the number of the last that came
local keys = require('call.keys')
local util = require('call.util')
local accounts = require('resources.accounts')
local holding = require('resources.holding')
local resources = require('resources.resource')

local call, int = redis.call, util.int

-- How long a waiter may be silent, and how long a slot is kept for one that has not heard of it yet.
local ALIVE_MS, GRANTED_MS = 5000, 2000

local callers = {}

function callers.tokens_of(caller)
  return tonumber(string.match(caller, '%*(.+)$') or 0)
end

-- Gives the caller a place, or keeps the one that it has.
function callers.add(ctx, r, caller)
  local state = resources.touch(ctx, r).state
  state.arrivals, state.has_callers = (state.arrivals or 0) % 1e12 + 1, true
  call('ZADD', keys.resource(ctx, r.name, 'waiting'), 'NX', int(state.arrivals), caller)
  call('ZADD', keys.resource(ctx, r.name, 'alive'), int(ctx.now + ALIVE_MS), caller)
end

function callers.place_of(ctx, r, caller)
  return call('ZRANK', keys.resource(ctx, r.name, 'waiting'), caller)
end

function callers.remove(ctx, r, caller)
  local waiting = keys.resource(ctx, resources.touch(ctx, r).name, 'waiting')
  call('ZREM', waiting, caller)
  call('ZREM', keys.resource(ctx, r.name, 'alive'), caller)
  r.state.has_callers = call('EXISTS', waiting) == 1 or nil
end

-- `alive` is from `upkeep/liveness.lua`.
function callers.forget_the_silent(ctx, r, alive)
  local key = keys.resource(ctx, r.name, 'alive')
  if alive.was_set_back then
    util.pull_back(key, ctx.now + ALIVE_MS)
  end
  for _, caller in ipairs(util.members_up_to(key, ctx.now, 20)) do
    callers.remove(ctx, r, caller)
  end
end

function callers.are_ready(ctx, r)
  return r.state.has_callers and not accounts.held_until(ctx, r, accounts.CALLERS)
end

function callers.grant_to_first(ctx, r)
  local caller = call('ZRANGE', keys.resource(ctx, r.name, 'waiting'), '0', '0')[1]
  if not caller then
    r.state.has_callers = nil
    return
  end
  callers.remove(ctx, r, caller)
  local lasts = math.min(ctx.rules.lease, GRANTED_MS)
  holding.acquire(ctx, r, caller, accounts.CALLERS, callers.tokens_of(caller), lasts)
  local inbox = keys.inbox(ctx, string.match(caller, '^[^.]*'))
  call('RPUSH', inbox, caller)
  call('PEXPIRE', inbox, util.lifetime(ctx, 10000))
end

return callers
