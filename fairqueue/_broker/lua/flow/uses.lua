-- What a running task has of each of its resources. Its lease keeps these in `flow`, with its keys:
--   uses    for each copy: name, tokens, in_flight, is_settled, and what `resources/accounts.lua` adds
--   hold    in their place on a Cluster: see `flow/asking.lua`
--   locks   the ids of its keys
--   is_cost_settled   see `scripts/settle.lua`
--   has_ledger        see `limits/charges.lua`
local accounts = require('resources.accounts')
local holding = require('resources.holding')
local pace = require('resources.pace')
local pushback = require('resources.pushback')
local resources = require('resources.resource')
local locks = require('flow.locks')
local needs = require('flow.needs')

local uses = {}

-- Takes the task's resources, and returns the `flow` of its lease.
function uses.begin(ctx, t, task, holder)
  local flow, ids = { uses = {} }, locks.ids_of(task)
  for i, r in ipairs(needs.copies_in(ctx, needs.name_for(task))) do
    local use = { name = r.name, tokens = needs.tokens_from(r, task.flow and task.flow.tokens) }
    holding.acquire(ctx, r, holder, t.id, use.tokens, ctx.rules.lease)
    accounts.note_start(ctx, r, t, use)
    flow.uses[i], use.in_flight = use, r.rules.adaptive and r.in_use or nil
  end
  flow.locks = ids[1] and ids or nil
  return flow
end

local function of_lease(lease)
  if lease.flow and lease.flow.uses then
    return lease.flow.uses
  end
  local shared = {} -- A lease that has no list holds the shared copies that its lane names.
  for name in string.gmatch(string.sub(lease.lane, 2), '[^+!]+') do
    shared[#shared + 1] = { name = name, tokens = 0 }
  end
  return shared
end

function uses.renew(ctx, lease, holder, took_us)
  for _, use in ipairs(of_lease(lease)) do
    local r = resources.load(ctx, use.name)
    resources.hold(ctx, r, holder, ctx.rules.lease)
    accounts.note_running(ctx, r, lease.tenant, use, took_us)
  end
end

-- Replaces estimates with the true amounts, which are by resource. Each is replaced once.
function uses.settle(ctx, lease, tokens)
  for _, use in ipairs(of_lease(lease)) do
    local amount = not use.is_settled and tokens[string.match(use.name, '^[^=]*')]
    if amount then
      local r = resources.touch(ctx, resources.load(ctx, use.name))
      pace.spend_tokens(ctx, r, amount - use.tokens)
      use.tokens, use.is_settled = amount, true
      accounts.note_tokens(ctx, r, lease.tenant, use)
    end
  end
end

-- Gives the resources back. Returns the longest pushback that they allow, or nil if there are none.
function uses.finish(ctx, lease, holder, outcome, took_us, detail)
  local cap = lease.flow and lease.flow.hold and lease.flow.hold.cap
  for _, use in ipairs(of_lease(lease)) do
    local r = resources.load(ctx, use.name)
    accounts.note_end(ctx, r, lease.tenant, use, took_us)
    holding.release(ctx, r, holder, {
      outcome = outcome, tenant = lease.tenant, started = lease.started, took_us = took_us,
      in_flight = use.in_flight or lease.in_flight, detail = detail,
    })
    cap = math.max(cap or 0, pushback.cap_of(r))
  end
  return cap
end

return uses
