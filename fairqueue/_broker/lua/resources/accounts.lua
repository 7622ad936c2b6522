-- What each tenant has had of a scarce copy, which decides who gets it next. `fq.slot` callers are '*'.
--
-- A tenant's `used` is the seconds of the copy's capacity that it has taken, over its weight. What
-- counts is whatever the copy is short of (`scarce`): its tokens, its starts, or time in its slots.
-- The copy's `clock` moves with the mean of those who wait, and a tenant that starts to wait is lifted to
-- about there. So idleness earns no credit, and a stream of new ids cannot keep the clock still.
--
-- An account is JSON:
--   used, weight, running, is_waiting
--   held_until, pushed_at, holds     see `resources/pushback.lua`
--   tally, reopens, probed_at        see `resources/breaker.lua`
--   cleared                          the copy's, when the account was written
local keys = require('call.keys')
local util = require('call.util')
local pace = require('resources.pace')
local resources = require('resources.resource')

local call, min, max = redis.call, math.min, math.max

-- A copy is scarce for this long after somebody had to wait for it.
local SCARCE_MS = 10000
local LEAST_BILL_S = 0.000001

local accounts = { CALLERS = '*', KEPT_MS = 60000 }

function accounts.open(ctx, r, tenant)
  r.accounts = r.accounts or {}
  local account = r.accounts[tenant]
  if not account then
    local stored = r.state.has_accounts and call('HGET', keys.resource(ctx, r.name, 'accounts'), tenant)
    account = stored and cjson.decode(stored) or { used = r.state.clock or 0, weight = 1, running = 0 }
    if account.cleared ~= r.state.cleared then
      account.held_until, account.pushed_at, account.tally, account.reopens = nil, nil, nil, nil
      account.holds, account.cleared = nil, r.state.cleared
    end
    r.accounts[tenant] = account
  end
  return account
end

-- Until when this tenant alone is held back, or nil.
function accounts.held_until(ctx, r, tenant)
  if r.state.has_accounts or r.accounts then
    local account = accounts.open(ctx, r, tenant)
    local at = max(account.held_until or 0, r.rules.breaker and account.reopens or 0)
    return at > ctx.now and at or nil
  end
end

-- For a copy that somebody waits for. `kind` is what holds it back.
function accounts.note_scarcity(ctx, r, kind)
  local state = r.state
  state.full_at = ctx.now
  if kind == 'tokens' then
    state.scarce, state.tokens_scarce_at = kind, ctx.now
  elseif kind ~= 'stop' and ctx.now - (state.tokens_scarce_at or 0) >= SCARCE_MS then
    state.scarce = kind
  end
end

local function set_used(ctx, r, tenant, account, used)
  account.used = used
  if account.is_waiting then
    call('ZADD', keys.resource(ctx, r.name, 'waiters'), 'XX', string.format('%.14g', used), tenant)
  end
end

function accounts.bill(ctx, r, tenant, seconds)
  local state, account = r.state, accounts.open(ctx, r, tenant)
  local weight = (state.weight or 0) + (account.is_waiting and 0 or account.weight)
  state.clock = (state.clock or 0) + seconds / max(weight, account.weight)
  set_used(ctx, r, tenant, account, account.used + seconds / account.weight)
end

-- What the tenant is ahead by is capacity, so a new weight changes how long that lasts.
function accounts.set_weight(ctx, r, tenant, weight)
  local state, account = r.state, accounts.open(ctx, r, tenant)
  if weight ~= account.weight then
    local lead = account.used - (state.clock or 0)
    if account.is_waiting then
      state.weight = (state.weight or 0) + weight - account.weight
    end
    if lead > 0 then
      set_used(ctx, r, tenant, account, account.used - lead + lead * account.weight / weight)
    end
    account.weight = weight
  end
end

-- Puts the tenant behind all who wait, so that another goes first after a pause.
function accounts.send_to_back(ctx, r, tenant)
  local account = accounts.open(ctx, r, tenant)
  local last = call('ZRANGE', keys.resource(ctx, r.name, 'waiters'), '-1', '-1', 'WITHSCORES')[2]
  local used = max(account.used, r.state.clock or 0, tonumber(last) or 0)
  set_used(ctx, r, tenant, account, used + max(LEAST_BILL_S, used * 1e-12))
end

-- For the tenant that is served next. One long call must not put newcomers far behind the others.
function accounts.move_clock_to(r, account)
  local state = r.state
  state.clock = max(account.used, min(state.clock or 0, account.used + 2 * (state.usual or 0)))
end

-- Moves an estimate of the median bill a step toward this one.
local function note_bill(state, seconds)
  local usual = state.usual or seconds
  state.usual = seconds > usual and min(seconds, usual * 1.125) or max(seconds, usual / 1.125)
end

local function slot_seconds(r, took_us)
  return max(LEAST_BILL_S, took_us / 1e6 / min(resources.limit_of(r), 1e6))
end

-- Bills a start, if the copy is scarce. `use` is the lease's record of it, which gets `by` and `billed`.
function accounts.note_start(ctx, r, t, use)
  local state = r.state
  if ctx.now - (state.full_at or 0) >= SCARCE_MS then
    return
  end
  accounts.set_weight(ctx, r, t.id, t.weight)
  local account = accounts.open(ctx, r, t.id)
  account.running, use.by = account.running + 1, state.scarce or 'limit'
  if use.by == 'limit' then
    use.billed = state.usual or slot_seconds(r, 1e6)
  else
    use.billed = max(LEAST_BILL_S, pace.seconds_of(r, use.by, use.tokens))
    note_bill(state, use.billed)
  end
  accounts.bill(ctx, r, t.id, use.billed)
end

local function correct(ctx, r, tenant, use, seconds)
  accounts.bill(ctx, r, tenant, seconds - use.billed)
  use.billed = seconds
end

function accounts.give_back(ctx, r, tenant, use)
  if use.by then
    correct(ctx, r, tenant, use, LEAST_BILL_S)
  end
end

function accounts.note_tokens(ctx, r, tenant, use)
  if use.by == 'tokens' then
    correct(ctx, r, tenant, use, max(LEAST_BILL_S, pace.seconds_of(r, 'tokens', use.tokens)))
  end
end

function accounts.note_running(ctx, r, tenant, use, took_us)
  if use.by == 'limit' and slot_seconds(r, took_us) > use.billed then
    correct(ctx, resources.touch(ctx, r), tenant, use, slot_seconds(r, took_us))
  end
end

function accounts.note_end(ctx, r, tenant, use, took_us)
  if use.by then
    local account = accounts.open(ctx, r, tenant)
    account.running = max(0, account.running - 1)
  end
  if use.by == 'limit' and took_us > 0 then
    correct(ctx, r, tenant, use, slot_seconds(r, took_us))
    note_bill(r.state, use.billed)
  end
end

-- For an offer that was not taken, and kept others waiting.
function accounts.note_waste(ctx, r, tenant, ms)
  accounts.bill(ctx, r, tenant, r.state.scarce == 'limit' and slot_seconds(r, ms * 1000) or ms / 1000)
end

local function forget_old(ctx, r, key, times)
  for _, tenant in ipairs(util.members_up_to(times, ctx.now, 2)) do
    local stored = call('HGET', key, tenant)
    local account = stored and cjson.decode(stored)
    if account and (account.is_waiting or account.running > 0 and r.in_use > 0) then
      call('ZADD', times, util.int(ctx.now + accounts.KEPT_MS), tenant)
    else
      call('HDEL', key, tenant)
      call('ZREM', times, tenant)
    end
  end
end

-- Writes the accounts that the call has opened. Each is forgotten once it has been unused for a while.
function accounts.save(ctx, r)
  local key, times = keys.resource(ctx, r.name, 'accounts'), keys.resource(ctx, r.name, 'account-times')
  local kept_ms = max(accounts.KEPT_MS, r.rules.breaker and 2 * r.rules.breaker.window or 0)
  for tenant, account in pairs(r.accounts) do
    call('HSET', key, tenant, cjson.encode(account))
    local needed_until = max(ctx.now, account.held_until or 0, account.reopens or 0)
    call('ZADD', times, util.int(needed_until + kept_ms), tenant)
    forget_old(ctx, r, key, times)
  end
  r.state.has_accounts = true
end

return accounts
