-- Writes the copies that a call has changed, and the indexes that find them again. In a copy's state:
--   timer        its score in `resource-timers`: when time alone could let a waiter in
--   listed       its score among its resource's `keys`, which has each key that is held or waited for.
--                That is when to look for dead holders, or NEVER.
--   stopped      its score among its resource's `stopped`: the end of its pushback or cooldown
--   forget_at    for an idle key, when its state expires. `is_expiring` says that its other keys will too.
local keys = require('call.keys')
local util = require('call.util')
local accounts = require('resources.accounts')
local pace = require('resources.pace')
local resources = require('resources.resource')

local call, int, max = redis.call, util.int, math.max

local NEVER = 1e13

local saving = {}

-- Until when an idle copy differs from a new one in a way that matters.
local function needed_until(ctx, r)
  local state, breaker = r.state, r.rules.breaker
  local _, paid_at = pace.obstacle(ctx, r, 0, 0)
  local at = max(paid_at or 0, state.pushed_until or 0, state.held_until or 0)
  if state.per_second or state.token_share or r.rules.adaptive then
    at = max(at, ctx.now) + accounts.KEPT_MS
  end
  if breaker and (state.ramp or state.tally and (state.worst or not r.keyed_of)) then
    at = max(at, max(ctx.now + breaker.cooldown, state.reopens or 0) + 2 * breaker.window)
  end
  return at
end

-- The keys that go when the copy is idle. A shared copy keeps its state and its adaptive limit.
local function passing_keys(ctx, r)
  local found = {}
  if r.state.has_accounts then
    found = { keys.resource(ctx, r.name, 'accounts'), keys.resource(ctx, r.name, 'account-times') }
  end
  if r.keyed_of and r.rules.adaptive then
    found[#found + 1] = keys.resource(ctx, r.name, 'samples')
    found[#found + 1] = keys.resource(ctx, r.name, 'controller')
  end
  return found
end

local function set_score(key, member, score)
  if score then
    call('ZADD', key, int(score), member)
  else
    call('ZREM', key, member)
  end
end

local function list_stop(ctx, r)
  local state, stopped = r.state, resources.stopped_until(ctx, r)
  if stopped ~= state.stopped then
    local key = keys.resource(ctx, r.keyed_of, 'stopped')
    state.stopped = stopped
    set_score(key, r.name, stopped)
    for _, name in ipairs(util.members_up_to(key, ctx.now, 4)) do
      call('ZREM', key, name)
    end
    local last = call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2]
    call('PEXPIRE', key, util.lifetime(ctx, max(0, (tonumber(last) or 0) - ctx.now)))
  end
end

local function list_key(ctx, r, is_busy)
  local state, listed = r.state, is_busy and NEVER or nil
  if r.in_use > 0 or state.has_callers then
    local is_planned = state.listed and state.listed < NEVER and not r.was_looked_at
    listed = is_planned and state.listed or ctx.now + ctx.rules.lease / 2
  end
  if listed ~= state.listed or r.was_looked_at then
    state.listed = listed
    set_score(keys.resource(ctx, r.keyed_of, 'keys'), r.name, listed)
  end
end

local function write(ctx, r, is_busy)
  local state, key = r.state, keys.resource(ctx, r.name)
  local kept_ms = not is_busy and needed_until(ctx, r) - ctx.now
  if kept_ms and kept_ms <= 0 then
    local gone = passing_keys(ctx, r)
    gone[#gone + 1] = r.keyed_of and key or nil
    if gone[1] then
      call('UNLINK', unpack(gone))
    end
    state.has_accounts, state.full_at, state.clock, state.is_expiring = nil, nil, nil, nil
    state.queue, state.has_queues = nil, nil
    if r.keyed_of then
      return
    end
  else
    if r.accounts then
      accounts.save(ctx, r)
    end
    for _, part in ipairs((kept_ms or state.is_expiring) and passing_keys(ctx, r) or {}) do
      if kept_ms then
        call('PEXPIRE', part, util.lifetime(ctx, kept_ms))
      else
        call('PERSIST', part)
      end
    end
    state.is_expiring = kept_ms and true or nil
  end
  state.written_at, state.forget_at = ctx.now, r.keyed_of and kept_ms and ctx.now + kept_ms or nil
  if state.forget_at then
    call('SET', key, cjson.encode(state), 'PX', util.lifetime(ctx, kept_ms))
  else
    call('SET', key, cjson.encode(state))
  end
end

-- Returns true if its timer has changed.
local function save(ctx, r)
  local state, timer = r.state, r.timer > 0 and r.timer or nil
  local is_busy = r.in_use > 0 or state.weight or state.wakes_at or state.offers or state.has_callers
  local has_new_timer = timer ~= state.timer or r.was_looked_at
  if has_new_timer then
    state.timer = timer
    set_score(ctx.keys.resource_timers, r.name, timer)
  end
  if r.keyed_of then
    list_key(ctx, r, is_busy)
    list_stop(ctx, r)
  end
  write(ctx, r, is_busy)
  return has_new_timer
end

-- Every changed copy must have been served.
function saving.save_all(ctx)
  local has_new_timer = false
  for _, r in pairs(ctx.resources) do
    has_new_timer = r.is_changed and save(ctx, r) or has_new_timer
  end
  ctx.resources = false
  if has_new_timer then
    saving.note_first_timer(ctx)
  end
end

-- Every call reads the first timer with the rest of `meta`, so timers cost the others nothing.
function saving.note_first_timer(ctx)
  local first = util.first_score(ctx.keys.resource_timers)
  if first ~= ctx.resource_timer then
    ctx.resource_timer = first
    call('HSET', ctx.keys.meta, '2:resource_timer', int(first))
  end
end

return saving
