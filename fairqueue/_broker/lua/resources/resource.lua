-- One copy of a resource: its own limit, rates, pushback and breaker, for the whole fleet.
-- The shared copy has the resource's name, and a key's copy is named 'resource=key'.
--
-- A call reads its state once, and `resources/saving.lua` writes it once. The state is JSON:
--   tokens, tokens_at, per_second, balance, balance_at, token_share   see `resources/pace.lua`
--   pushed_until, pushed_at, succeeded_from, held_until   see `resources/pushback.lua`
--   reopens, ramp, ramp_calls, tally, worst          see `resources/breaker.lua`
--   offers                                           see `resources/offers.lua`
--   clock, usual, full_at, scarce, tokens_scarce_at, has_accounts   see `resources/accounts.lua`
--   weight, wakes_at, wakes_all, queue, has_queues   see `resources/waiters.lua`
--   has_callers, callers_go_next, arrivals           see `resources/callers.lua`
--   limit, version                 an adaptive limit, and how often it has been written
--   resets, cleared                how often its resource had been reset, and it has been cleared
--   timer, listed, stopped, written_at, forget_at, is_expiring   see `resources/saving.lua`
local keys = require('call.keys')
local rules = require('call.rules')
local util = require('call.util')

local call, decode, min, max = redis.call, cjson.decode, math.min, math.max

local NO_RULES = {}

local resources = { MOST_PUSHBACK_MS = 3600000 }

-- The policy's rules for a copy, under the overrides of its resource and of its key; and how often the
-- resource has been reset. No rules if the caller's policy lacks the resource.
function resources.rules_of(ctx, name)
  local resource = string.match(name, '^[^=]*')
  local limits = rules.field(ctx, 'r:' .. resource)
  if not (limits and ctx.has_resource_overrides) then
    return limits, nil
  end
  local stored = call('HMGET', ctx.keys.resource_overrides, resource, name, resource .. ' resets')
  for i = 1, 2 do
    if stored[i] then
      local override = decode(stored[i])
      limits = rules.merge(limits, override)
      limits.adaptive = override.limit == nil and limits.adaptive
    end
  end
  return limits, stored[3] or nil
end

-- Clears a pushback, a slowed rate and an open breaker, those of single tenants too, and any debt of more
-- than a period's tokens.
function resources.clear(ctx, r)
  local state = r.state
  state.pushed_until, state.pushed_at, state.per_second, state.token_share = nil, nil, nil, nil
  state.reopens, state.ramp, state.ramp_calls, state.tally, state.worst = nil, nil, nil, nil, nil
  state.balance = state.balance and r.rules.tokens and max(state.balance, -r.rules.tokens[1]) or nil
  state.held_until, state.cleared = nil, (state.cleared or 0) + 1
  state.wakes_at, state.wakes_all = state.wakes_at and ctx.now, state.wakes_at and true
end

local function read_state(ctx, r, resets)
  local stored = call('GET', keys.resource(ctx, r.name))
  local state = stored and decode(stored) or {}
  if state.forget_at and ctx.now >= state.forget_at then
    state = { has_accounts = state.has_accounts, forget_at = state.forget_at, cleared = ctx.now }
  end
  r.state, r.is_stored = state, stored and true
  local was_set_back = util.is_from_the_future(ctx, state.written_at)
  if was_set_back then
    state.tokens, state.balance, state.full_at, state.offers = nil, nil, nil, nil
  end
  if stored and (was_set_back or resets and resets ~= state.resets) then
    resources.clear(ctx, r)
  end
  state.resets = resets or state.resets
end

-- A copy that the caller's policy lacks has no rules, and holds nothing back.
function resources.load(ctx, name)
  ctx.resources = ctx.resources or {}
  local r = ctx.resources[name]
  if not r then
    local limits, resets = resources.rules_of(ctx, name)
    local holders = keys.resource(ctx, name, 'holders')
    r = {
      name = name, keyed_of = string.match(name, '^([^=]*)='), rules = limits or NO_RULES,
      is_known = limits and true, holders = holders, in_use = 0,
      state = false, is_stored = false, accounts = false,
      -- It is to be written; it is in `ctx.unserved`; when time alone could change it, or 0.
      is_changed = false, is_unserved = false, timer = 0,
    }
    read_state(ctx, r, resets)
    if r.is_stored or not r.keyed_of then
      r.in_use = call('ZCARD', holders)
    end
    ctx.resources[name], ctx.budget = r, ctx.budget - 1
  end
  return r
end

-- Has its waiters served (`flow/serving.lua`), and then its state written.
function resources.touch(ctx, r)
  if not r.is_unserved then
    ctx.unserved = ctx.unserved or {}
    r.is_changed, r.is_unserved, ctx.unserved[#ctx.unserved + 1] = true, true, r
  end
  return r
end

function resources.limit_of(r)
  local limits = r.rules
  if limits.adaptive and r.state.limit then
    return max(limits.min_limit, min(limits.max_limit, r.state.limit))
  end
  return limits.limit or math.huge
end

-- Until when a pushback or an open breaker lets nothing start, or nil.
function resources.stopped_until(ctx, r)
  local state = r.state
  local at = max(state.pushed_until or 0, r.rules.breaker and state.reopens or 0)
  return at > ctx.now and at or nil
end

-- Adds a holder, or keeps one for longer.
function resources.hold(ctx, r, holder, lasts)
  r.in_use = r.in_use + call('ZADD', r.holders, util.int(ctx.now + lasts), holder)
end

return resources
