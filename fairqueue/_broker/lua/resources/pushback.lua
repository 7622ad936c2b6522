-- A call that was asked to slow down pauses its copy, and slows the copy's rates.
--
-- A tenant that is pushed back again, with no success of its own while another has had one, is the
-- cause itself. Then it alone is held back, and for longer each time.
--   In the copy's state   pushed_until, pushed_at; succeeded_from: when the last success began;
--                         held_until: the latest of its tenants'
--   In an account         held_until; and since its last success, pushed_at: its first pushback, and holds
local accounts = require('resources.accounts')
local pace = require('resources.pace')
local resources = require('resources.resource')

local max = math.max

local MOST_DOUBLINGS = 4

local pushback = {}

function pushback.cap_of(r)
  return r.rules.max_pushback or resources.MOST_PUSHBACK_MS
end

local function hold_tenant(ctx, r, account, pause)
  if ctx.now >= (account.held_until or 0) then
    account.holds = (account.holds or 0) + 1
  end
  local doubled = pause * 2 ^ math.min(MOST_DOUBLINGS, (account.holds or 1) - 1)
  account.held_until = max(account.held_until or 0, ctx.now + math.min(doubled, pushback.cap_of(r)))
  r.state.held_until = max(r.state.held_until or 0, account.held_until)
end

function pushback.observe(ctx, r, tenant, pause, started)
  local state, account = r.state, accounts.open(ctx, r, tenant)
  if account.pushed_at and (state.succeeded_from or -1) >= account.pushed_at then
    return hold_tenant(ctx, r, account, pause)
  end
  local ends = ctx.now + math.min(pause, pushback.cap_of(r))
  account.pushed_at, state.pushed_until = account.pushed_at or ctx.now, max(state.pushed_until or 0, ends)
  accounts.send_to_back(ctx, r, tenant)
  -- Calls that were in flight together meet one overload, and slow the rates once.
  if started >= (state.pushed_at or 0) then
    state.pushed_at = ctx.now
    pace.slow_down(ctx, r)
  end
end

function pushback.note_success(ctx, r, tenant, started)
  local state = r.state
  pace.speed_up(r)
  if state.pushed_until and (state.has_accounts or r.accounts) then
    state.succeeded_from = max(state.succeeded_from or 0, started)
    local account = accounts.open(ctx, r, tenant)
    account.pushed_at, account.holds = nil, nil
  end
end

return pushback
