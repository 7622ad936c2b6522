-- Whether a copy has room, and the room that it keeps for strands whose turn has come.
--
-- An offer lasts while its strand waits for a worker's slot, and lapses if that takes too long.
-- A paced rate stands still while a start is kept of it. So where callers or another queue's workers could
-- use it, an offer that is not firm keeps the rates only until it `yields`: time enough for an idle worker.
-- The copy's `offers` are by the strand's id: tenant, tokens, made_at, lapses, yields.
local util = require('call.util')
local accounts = require('resources.accounts')
local pace = require('resources.pace')
local resources = require('resources.resource')

-- The state is read whole, so it must stay small. More are made as these are taken.
local MOST_OFFERS = 32
local YIELDS_MS = 50

local offers = {}

local function obstacle(ctx, r, slots, starts, tokens)
  local stopped_until = resources.stopped_until(ctx, r)
  if stopped_until then
    return 'stop', stopped_until
  end
  local limit = math.min(resources.limit_of(r), r.rules.breaker and r.state.ramp or math.huge)
  if r.in_use + slots >= limit then
    return 'limit', 0
  end
  return pace.obstacle(ctx, r, starts, tokens)
end

-- What holds back a call that has no offer, and when time alone could end that, or 0. Nil if nothing does.
-- It is 'stop', 'limit', 'rate' or 'tokens'.
function offers.obstacle(ctx, r)
  local slots, starts, tokens = 0, 0, 0
  for _, offer in pairs(r.state.offers or {}) do
    slots = slots + 1
    if not offer.yields or ctx.now < offer.yields then
      starts, tokens = starts + 1, tokens + offer.tokens
    end
  end
  if slots >= MOST_OFFERS then
    return 'limit', 0
  end
  return obstacle(ctx, r, slots, starts, tokens)
end

-- Nobody passes those who wait, except by an offer.
function offers.may_enter(ctx, r, strand_id)
  local state = r.state
  if state.offers and state.offers[strand_id] then
    return not obstacle(ctx, r, 0, 0, 0)
  end
  return not (state.weight or state.has_callers or offers.obstacle(ctx, r))
end

function offers.make(ctx, r, strand_id, tenant, tokens, lasts, is_firm)
  local state = resources.touch(ctx, r).state
  local is_paced = r.rules.per_second or r.rules.tokens
  local yields = is_paced and not is_firm and (state.has_queues or state.has_callers)
  state.offers = state.offers or {}
  state.offers[strand_id] = {
    tenant = tenant, tokens = tokens, made_at = ctx.now, lapses = ctx.now + lasts,
    yields = yields and ctx.now + YIELDS_MS or nil,
  }
end

function offers.withdraw(ctx, r, strand_id)
  local state = r.state
  if state.offers and state.offers[strand_id] then
    resources.touch(ctx, r)
    state.offers[strand_id] = nil
    state.offers = next(state.offers) and state.offers or nil
  end
end

function offers.drop_lapsed(ctx, r)
  for strand_id, offer in pairs(r.state.offers or {}) do
    if ctx.now >= offer.lapses then
      offers.withdraw(ctx, r, strand_id)
      local kept_until = r.state.scarce ~= 'limit' and offer.yields or offer.lapses
      accounts.note_waste(ctx, r, offer.tenant, kept_until - offer.made_at)
    end
  end
end

-- When the first lapses or yields, or 0.
function offers.next_lapse(ctx, r)
  local at = 0
  for _, offer in pairs(r.state.offers or {}) do
    at = util.earlier(at, offer.yields and ctx.now < offer.yields and offer.yields or offer.lapses)
  end
  return at
end

return offers
