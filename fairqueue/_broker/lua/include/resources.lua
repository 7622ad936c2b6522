-- Resources: fleet-wide gates with a limit, a rate and a breaker.
--@include breaker
--@include queues

local open_resources = {}

-- False if the caller's policy has no such resource, which leaves the gate open.
local function load_resource(name)
  if open_resources[name] == nil then
    local limits = rule('r:' .. name)
    local key = P .. 'r:' .. name
    local stored = limits and call('GET', key)
    open_resources[name] = limits and {
      name = name, key = key, rules = limits, stored = stored,
      state = stored and decode(stored) or { line = {}, patience = {} },
      in_use = call('ZCARD', key .. ':holders'),
    }
  end
  return open_resources[name]
end

local function limit_of(r)
  local limits = r.rules
  if limits.adaptive and r.state.limit then
    return max(limits.min_limit, min(limits.max_limit, r.state.limit))
  end
  return limits.limit or math.huge
end

local function per_second(r)
  return min(r.rules.per_second, r.state.per_second or math.huge)
end

-- Starts are evenly spaced; 50 ms of slack keeps the time that a wake-up takes from adding up.
local function tokens_of(r)
  local state, rate = r.state, per_second(r)
  return min(1 + rate / 20, state.tokens and state.tokens + max(0, now - state.tokens_at) / 1000 * rate or 1)
end

-- How many may start now, and the time at which the clock alone could raise that.
local function room_in(r)
  local state = r.state
  if state.pushed_until and now < state.pushed_until then
    return 0, state.pushed_until
  end
  local cap = r.rules.breaker and breaker_cap(state) or math.huge
  local room = min(limit_of(r), cap) - r.in_use
  if cap == 0 then
    return 0, state.reopens
  elseif r.rules.per_second and room > 0 then
    local tokens = tokens_of(r) + 1e-9
    return min(room, floor(tokens)), now + ceil((1 - tokens % 1) / per_second(r) * 1000)
  end
  return room
end

local function acquire(r, holder, lasts)
  if r.rules.per_second then
    r.state.tokens, r.state.tokens_at = tokens_of(r) - 1, now
  end
  r.in_use = r.in_use + call('ZADD', r.key .. ':holders', int(now + lasts), holder)
  if r.rules.slow then
    call('ZADD', r.key .. ':started', int(now), holder)
  end
  if room_in(r) < 1 then
    r.state.full_at = now
  end
end

local function resources_of(gate)
  local found = {}
  for name in string.gmatch(gate, '[^+]+') do
    found[#found + 1] = load_resource(name) or nil
  end
  return found
end
