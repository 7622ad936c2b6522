-- Resources: fleet-wide gates with a limit, a rate and a breaker.
-- Parties that found a resource closed stand in its line: queues with a free worker slot, and '*'
-- for all `fq.slot` callers. A freed slot is offered to the party in front, which then leaves the
-- line, so the resource rotates among them. An offer that is not taken lapses.
--@include breaker
--@include queues

local CALLERS, OFFER_MS, MAX_SAMPLES = '*', 1000, 1000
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

local function place_in_line(r, party)
  for position, place in ipairs(r.state.line) do
    if place.party == party then
      return position, place
    end
  end
end

local function join_line(r, party)
  if not place_in_line(r, party) then
    table.insert(r.state.line, { party = party })
  end
end

local function leave_line(r, party)
  local position = place_in_line(r, party)
  if position then
    table.remove(r.state.line, position)
    r.state.patience[party] = nil
  end
end

-- The first caller holds the slot at once, on a short lease until it hears of that.
local function grant_to_caller(r)
  local caller = call('ZPOPMIN', r.key .. ':waiting')[1]
  if caller then
    call('ZREM', r.key .. ':alive', caller)
    acquire(r, caller, min(rules.lease, 2 * OFFER_MS))
    local inbox = P .. 'inbox:' .. match(caller, '^(.+)%.')
    call('RPUSH', inbox, caller)
    expire_in(inbox, 10000)
  end
  return caller
end

-- Offers the free slots down the line. Returns how many are left for anyone, and when to look again.
local function offer(r)
  local line, position, offered, lapses = r.state.line, 1, 0, nil
  local room, grows = room_in(r)
  while line[position] do
    local place = line[position]
    if offered >= room then
      place.lapses, position = nil, position + 1
    elseif place.party == CALLERS then
      table.remove(line, position)
      if grant_to_caller(r) and call('EXISTS', r.key .. ':waiting') == 1 then
        table.insert(line, place)
      end
      room, grows = room_in(r)
    elseif place.lapses and now >= place.lapses then
      -- Its workers are busy or gone. The next offer lasts longer, so long tasks get their turn.
      r.state.patience[place.party] = min(rules.lease, 2 * (r.state.patience[place.party] or OFFER_MS))
      table.remove(line, position)
    else
      if not place.lapses then
        place.lapses = now + (r.state.patience[place.party] or OFFER_MS)
        wake(place.party)
      end
      position, offered, lapses = position + 1, offered + 1, earlier(lapses, place.lapses)
    end
  end
  return room - offered, earlier(grows, lapses)
end

-- Whether the party may take a slot now. If not, it joins the line and learns when to ask again.
local function may_enter(r, party)
  local spare, again = offer(r)
  local _, place = place_in_line(r, party)
  if spare >= 1 or place and place.lapses then
    return true
  end
  join_line(r, party)
  r.state.full_at = now
  return false, again
end

local function add_sample(r, outcome, latency_us, in_flight)
  local sample = format('%s %d %d %d', outcome, latency_us, in_flight, now)
  if call('RPUSH', r.key .. ':samples', sample) > MAX_SAMPLES then
    call('LPOP', r.key .. ':samples')
  end
end

local function push_back(r, pause, started)
  local state = r.state
  state.pushed_until = max(state.pushed_until or 0, now + pause)
  -- Calls that were in flight together meet one overload, and halve the rate once.
  if r.rules.per_second and started >= (state.pushed_at or 0) then
    state.tokens, state.tokens_at, state.pushed_at = min(1, tokens_of(r)), now, now
    state.per_second = max(r.rules.per_second / 100, per_second(r) / 2)
  end
end

-- `ended` has outcome, started, took_us, in_flight and, for a pushback, pause.
local function release(r, holder, ended)
  local state, outcome = r.state, ended.outcome
  r.in_use = r.in_use - call('ZREM', r.key .. ':holders', holder)
  local counted_slow = r.rules.slow and call('ZREM', r.key .. ':started', holder) == 0
  local dropped = outcome == 'timed_out' or outcome == 'pushback'
  local failed = dropped or outcome == 'failed' or outcome == 'retried'
  if outcome == 'pushback' then
    push_back(r, ended.pause, ended.started)
  elseif outcome == 'succeeded' and state.per_second then
    local raised = state.per_second + min(0.5, (r.rules.per_second or 0) / 40)
    state.per_second = raised < (r.rules.per_second or 0) and raised or nil
  end
  if failed or outcome == 'succeeded' then
    if r.rules.breaker then
      observe_call(state, r.rules.breaker, failed, ended.started, limit_of(r))
    end
    if r.rules.adaptive and not counted_slow then
      add_sample(r, dropped and 'dropped' or failed and 'ignored' or 'success', ended.took_us, ended.in_flight)
    end
  end
end

local function resources_of(gate)
  local found = {}
  for name in string.gmatch(gate, '[^+]+') do
    found[#found + 1] = load_resource(name) or nil
  end
  return found
end

local function save_resources()
  for _, r in pairs(open_resources) do
    if r then
      offer(r)
      local packed = encode(r.state)
      if packed ~= r.stored then
        call('SET', r.key, packed)
      end
    end
  end
end
