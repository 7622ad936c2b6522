-- An `fq.slot` caller at a copy of a resource. `resources/callers.lua` says how a caller is named.
-- Arguments: the copy, and one of
--   'enter', caller    take a slot, or a place in the waiting room; repeat it to keep that place
--   'renew', callers
--   'settle', caller, the true tokens less the estimate
--   'leave', caller, outcome, microseconds held, holders at its start, detail
-- 'enter' returns {'in', holders}, {'wait', milliseconds until it should ask again}, {'full', 0}, or
-- {'never', the most tokens that can pass}.
local util = require('call.util')
local accounts = require('resources.accounts')
local callers = require('resources.callers')
local holding = require('resources.holding')
local pace = require('resources.pace')
local resources = require('resources.resource')
local serving = require('flow.serving')
local commit = require('life.commit')
local copies = require('upkeep.copies')
local liveness = require('upkeep.liveness')

local call = redis.call

local function enter(ctx, r, caller)
  if not call('ZSCORE', r.holders, caller) then
    if r.rules.tokens and callers.tokens_of(caller) > r.rules.tokens[1] then
      return { 'never', r.rules.tokens[1] }
    end
    callers.add(ctx, r, caller)
  end
  serving.serve_all(ctx)
  if call('ZSCORE', r.holders, caller) then
    resources.hold(ctx, r, caller, ctx.rules.lease)
    return { 'in', r.in_use }
  elseif callers.place_of(ctx, r, caller) >= r.rules.max_waiting then
    callers.remove(ctx, r, caller)
    return { 'full', 0 }
  end
  local wait = r.timer > 0 and math.max(1, r.timer - ctx.now) or 1000
  return { 'wait', math.ceil(math.min(1000, ctx.rules.lease / 4, wait)) }
end

local function leave(ctx, r, args)
  local caller, took_us = args[3], tonumber(args[5])
  callers.remove(ctx, r, caller)
  if call('ZSCORE', r.holders, caller) then
    holding.release(ctx, r, caller, {
      outcome = args[4], tenant = accounts.CALLERS, started = ctx.now - math.floor(took_us / 1000),
      took_us = took_us, in_flight = tonumber(args[6]), detail = args[7],
    })
  end
end

return function(ctx, args)
  local r, action, reply = resources.load(ctx, args[1]), args[2], nil
  if not r.is_known then
    return { 'in', 0 }
  end
  resources.touch(ctx, r)
  if action == 'leave' then
    leave(ctx, r, args)
  elseif action == 'settle' then
    pace.spend_tokens(ctx, r, tonumber(args[4]))
  elseif action == 'renew' then
    for at = 3, #args do
      call('ZADD', r.holders, 'XX', util.int(ctx.now + ctx.rules.lease), args[at])
    end
    copies.reap(ctx, r, liveness.observe(ctx))
  else
    copies.reap(ctx, r, liveness.observe(ctx))
    reply = enter(ctx, r, args[3])
  end
  commit.save_all(ctx)
  return reply
end
