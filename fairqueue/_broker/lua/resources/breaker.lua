-- A copy's circuit breaker, and one for each of its tenants.
--
-- Closed, it counts calls over a rolling window. Open, it lets nothing start until `reopens`. Then `ramp`
-- caps the holders: one probe, doubled by each round of successes up to the limit.
--
-- It opens only if the copy fails without its `worst` tenant too, or has no other. Otherwise that
-- tenant's own opens, and its calls count no more until one probe of its own has succeeded.
local accounts = require('resources.accounts')
local resources = require('resources.resource')
local waiters = require('resources.waiters')

local max = math.max

local COUNTS = { 'calls', 'errors', 'old_calls', 'old_errors' }

local breaker = {}

-- `owner` is the copy's state or an account. A tally from before the copy last opened is void.
local function tally_of(ctx, r, owner)
  local window, opened = math.floor(ctx.now / r.rules.breaker.window), r.state.reopens
  local tally = owner.tally and owner.tally.opened == opened and owner.tally or { window = window - 2 }
  if tally.window ~= window then
    local follows = tally.window == window - 1
    tally = { window = window, opened = opened, calls = 0, errors = 0,
      old_calls = follows and tally.calls or 0, old_errors = follows and tally.errors or 0 }
  end
  owner.tally = tally
  return tally
end

local function calls_and_errors(ctx, r, owner)
  local tally, window = tally_of(ctx, r, owner), r.rules.breaker.window
  local weight = 1 - ctx.now % window / window
  return tally.calls + tally.old_calls * weight, tally.errors + tally.old_errors * weight
end

local function is_failing(ctx, r, owner)
  local calls, errors = calls_and_errors(ctx, r, owner)
  return calls >= max(2, r.rules.breaker.min_calls) and errors >= calls * r.rules.breaker.error_ratio
end

local function open(ctx, r, tenant)
  local state = r.state
  state.reopens, state.ramp, state.ramp_calls = ctx.now + r.rules.breaker.cooldown, 1, 0
  state.tally, state.worst = nil, nil
  accounts.send_to_back(ctx, r, tenant)
end

local function open_for_tenant(ctx, r, tenant)
  local account = accounts.open(ctx, r, tenant)
  local total, own = tally_of(ctx, r, r.state), tally_of(ctx, r, account)
  for _, count in ipairs(COUNTS) do
    total[count] = max(0, total[count] - own[count])
  end
  account.reopens, account.probed_at, account.tally = ctx.now + r.rules.breaker.cooldown, nil, nil
end

local function fails_without(ctx, r, tenant)
  local calls, errors = calls_and_errors(ctx, r, r.state)
  local own_calls, own_errors = calls_and_errors(ctx, r, accounts.open(ctx, r, tenant))
  if calls - own_calls < 1e-6 then
    return not waiters.has_other_than(ctx, r, tenant)
  end
  return errors - own_errors >= (calls - own_calls) * r.rules.breaker.error_ratio - 1e-6
end

local function note_failure(ctx, r, tenant)
  local state = r.state
  local function errors_of(id)
    return (select(2, calls_and_errors(ctx, r, accounts.open(ctx, r, id))))
  end
  if not state.worst or errors_of(tenant) >= errors_of(state.worst) then
    state.worst = tenant
  end
  if not is_failing(ctx, r, state) then
    if is_failing(ctx, r, accounts.open(ctx, r, tenant)) then
      open_for_tenant(ctx, r, tenant)
    end
  elseif fails_without(ctx, r, state.worst) then
    open(ctx, r, tenant)
  else
    open_for_tenant(ctx, r, state.worst)
  end
end

local function note_success(r)
  local state = r.state
  if state.ramp then
    state.ramp_calls = state.ramp_calls + 1
    if state.ramp_calls >= state.ramp then
      local doubled = state.ramp * 2
      state.ramp, state.ramp_calls = doubled < math.min(resources.limit_of(r), 64) and doubled or nil, 0
    end
  end
end

-- A tenant whose own breaker is open gets one call for each cooldown. `probed_at` is when the first began.
function breaker.note_start(ctx, r, tenant)
  local account = (r.state.has_accounts or r.accounts) and accounts.open(ctx, r, tenant)
  if account and account.reopens then
    account.reopens, account.probed_at = ctx.now + r.rules.breaker.cooldown, account.probed_at or ctx.now
  end
end

-- A call that began before a breaker opened says nothing of the present.
function breaker.observe(ctx, r, tenant, failed, started)
  local state, account = r.state, accounts.open(ctx, r, tenant)
  if account.reopens then
    if not failed and account.probed_at and started >= account.probed_at then
      account.reopens, account.probed_at = nil, nil
      waiters.wake_tenant(ctx, r, tenant)
    end
  elseif state.reopens and started < state.reopens then
    return
  elseif failed and state.ramp == 1 then
    open(ctx, r, tenant)
  else
    for _, owner in ipairs({ state, account }) do
      local tally = tally_of(ctx, r, owner)
      tally.calls, tally.errors = tally.calls + 1, tally.errors + (failed and 1 or 0)
    end
    if failed then
      note_failure(ctx, r, tenant)
    else
      note_success(r)
    end
  end
end

return breaker
