-- A resource: a fleet-wide limit, rate and breaker. Its state is JSON:
--   line, patience                 who waits for a slot; see `resources/offers.lua`
--   full_at                        when it last had no room
--   tokens, tokens_at, per_second  its rate, which a pushback may have slowed
--   pushed_until, pushed_at        the last pushback
--   reopens, ramp, ramp_calls, tally   see `resources/breaker.lua`
--   limit, version                 an adaptive limit, and how often it has been written
--   arrivals                       the number of the last `fq.slot` caller that waited
--   written_at
local keys = require('call.keys')
local rules = require('call.rules')
local util = require('call.util')
local breaker = require('resources.breaker')

local call, min, max = redis.call, math.min, math.max

-- A resource that was full within this time is what its tenants compete for.
local SCARCE_MS = 10000

local resources = {}

local function forget_times(ctx, state)
  state.line, state.tokens, state.full_at, state.pushed_until, state.pushed_at = {}, nil, nil, nil, nil
  state.reopens = state.reopens and min(state.reopens, ctx.now)
end

-- False if the caller's policy has no such resource, which then holds nothing back.
function resources.load(ctx, name)
  ctx.resources = ctx.resources or {}
  if ctx.resources[name] == nil then
    local limits = rules.field(ctx, 'r:' .. name)
    local stored = limits and call('GET', keys.resource(ctx, name))
    local state = stored and cjson.decode(stored) or { line = {}, patience = {} }
    if util.is_from_the_future(ctx, state.written_at) then
      forget_times(ctx, state)
    end
    local holders = keys.resource(ctx, name, 'holders')
    ctx.resources[name] = limits and {
      name = name, rules = limits, state = state, holders = holders, in_use = call('ZCARD', holders),
    }
  end
  return ctx.resources[name]
end

-- A line's name is the resources that its tasks need, joined by '+', after a '!' if they are suspects.
function resources.of_line(ctx, line)
  local found = {}
  for name in string.gmatch(line, '[^+!]+') do
    found[#found + 1] = resources.load(ctx, name) or nil
  end
  return found
end

function resources.limit_of(r)
  local limits = r.rules
  if limits.adaptive and r.state.limit then
    return max(limits.min_limit, min(limits.max_limit, r.state.limit))
  end
  return limits.limit or math.huge
end

function resources.per_second(r)
  return min(r.rules.per_second, r.state.per_second or math.huge)
end

-- Starts are evenly spaced; 50 ms of slack keeps the time that a wake-up takes from adding up.
function resources.tokens_of(ctx, r)
  local state, rate = r.state, resources.per_second(r)
  if not state.tokens then
    return 1
  end
  return min(1 + rate / 20, state.tokens + max(0, ctx.now - state.tokens_at) / 1000 * rate)
end

-- How many may start now, and the time at which the clock alone could raise that.
function resources.room_in(ctx, r)
  local state = r.state
  if state.pushed_until and ctx.now < state.pushed_until then
    return 0, state.pushed_until
  end
  local cap = r.rules.breaker and breaker.cap(ctx, state) or math.huge
  local room = min(resources.limit_of(r), cap) - r.in_use
  if cap == 0 then
    return 0, state.reopens
  elseif r.rules.per_second and room > 0 then
    local tokens = resources.tokens_of(ctx, r) + 1e-9
    local next_token_in = math.ceil((1 - tokens % 1) / resources.per_second(r) * 1000)
    return min(room, math.floor(tokens)), ctx.now + next_token_in
  end
  return room
end

function resources.is_line_scarce(ctx, line)
  for _, r in ipairs(resources.of_line(ctx, line)) do
    if r.state.full_at and ctx.now - r.state.full_at < SCARCE_MS or resources.room_in(ctx, r) < 1 then
      return true
    end
  end
  return false
end

-- Adds a holder, or keeps one for longer.
function resources.hold(ctx, r, holder, lasts)
  r.in_use = r.in_use + call('ZADD', r.holders, util.int(ctx.now + lasts), holder)
end

function resources.acquire(ctx, r, holder, lasts)
  if r.rules.per_second then
    r.state.tokens, r.state.tokens_at = resources.tokens_of(ctx, r) - 1, ctx.now
  end
  resources.hold(ctx, r, holder, lasts)
  if r.rules.slow then
    call('ZADD', keys.resource(ctx, r.name, 'started'), util.int(ctx.now), holder)
  end
  if resources.room_in(ctx, r) < 1 then
    r.state.full_at = ctx.now
  end
end

function resources.save(ctx, r)
  r.state.written_at = ctx.now
  call('SET', keys.resource(ctx, r.name), cjson.encode(r.state))
end

return resources
