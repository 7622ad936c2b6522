-- On a Cluster, a copy lives on its home shard, and the strands that need it on their tenants' shards.
-- This is the copy's side. A worker brings a strand's request, and `flow/asking.lua` is the strand's side.
--
-- A request has strand, tenant, queue, weight, place, tokens and misses. While its strand waits, it is JSON
-- in the copy's hash `requests`. A strand hears of its turn by the letter 'turn COPY STRAND NEWS':
--   go, first     it has an offer; 'first' if others wait behind it
--   held, waits   it is held back until a time now, or no longer
-- The hash `uses` has, for each holder, what `flow/uses.lua` keeps in a lease on one Redis.
local keys = require('call.keys')
local util = require('call.util')
local mail = require('records.mail')
local accounts = require('resources.accounts')
local holding = require('resources.holding')
local offers = require('resources.offers')
local pace = require('resources.pace')
local resources = require('resources.resource')
local waiters = require('resources.waiters')

local call = redis.call
local OFFER_MS, KEEPS_AFTER, MOST_DOUBLINGS, LEADS_MS = 1000, 2, 12, 50

local visitors = {}

local function tenant_of(request)
  return { id = request.tenant, weight = request.weight, q = { name = request.queue } }
end

local function tokens_of(r, request)
  return math.min(request.tokens, r.rules.tokens and r.rules.tokens[1] or math.huge)
end

local function has_offer(r, strand_id)
  return r.state.offers and r.state.offers[strand_id]
end

local function read(ctx, r, part, field)
  local stored = call('HGET', keys.resource(ctx, r.name, part), field)
  return stored and cjson.decode(stored)
end

local function write(ctx, r, part, field, fields)
  call('HSET', keys.resource(ctx, r.name, part), field, cjson.encode(fields))
end

local function make_offer(ctx, r, request, is_firm)
  local lasts = OFFER_MS * 2 ^ math.min(MOST_DOUBLINGS, math.max(0, request.misses - 1))
  offers.make(ctx, r, request.strand, request.tenant, tokens_of(r, request), math.min(ctx.rules.lease, lasts),
    is_firm or request.misses >= KEEPS_AFTER)
end

local function tell(ctx, r, request, news)
  mail.post(ctx, string.format('turn %s %s %s', r.name, request.strand, news), request.queue)
end

-- Gives the strand a place, or keeps the one that it has. Returns 'held', 'stopped' or 'waits'.
function visitors.wait(ctx, r, request, is_backlogged)
  local before = read(ctx, r, 'requests', request.strand)
  local held_until = waiters.held_until(ctx, r, request.tenant)
  request.is_asleep = held_until and true or nil
  if before and before.is_asleep ~= request.is_asleep then
    local remove = before.is_asleep and waiters.remove_sleeper or waiters.remove
    remove(ctx, r, request.tenant, request.strand)
    tell(ctx, r, request, held_until and 'held' or 'waits')
  end
  write(ctx, r, 'requests', request.strand, request)
  if held_until then
    waiters.add_sleeper(ctx, r, tenant_of(request), request.strand, request.place, held_until)
    return 'held'
  end
  waiters.add(ctx, r, tenant_of(request), request.strand, request.place, is_backlogged)
  return resources.stopped_until(ctx, r) and 'stopped' or 'waits'
end

-- For a strand that waits by its own record. The copy may have lost it in a failover.
function visitors.remind(ctx, r, request)
  if not has_offer(r, request.strand) then
    visitors.wait(ctx, r, request, true)
  end
end

-- Nil if the strand may enter now. Otherwise it waits, and this returns how.
function visitors.try(ctx, r, request, is_backlogged)
  if waiters.held_until(ctx, r, request.tenant) or not offers.may_enter(ctx, r, request.strand) then
    is_backlogged = is_backlogged or has_offer(r, request.strand)
    offers.withdraw(ctx, r, request.strand)
    return visitors.wait(ctx, r, request, is_backlogged)
  end
end

-- Keeps room for a strand that has yet to get its other copies.
function visitors.keep(ctx, r, request)
  make_offer(ctx, r, request, true)
end

-- For an offer that will not be taken. The others have waited behind it, which its tenant pays for.
function visitors.decline(ctx, r, strand_id)
  local offer = has_offer(r, strand_id)
  if offer then
    offers.withdraw(ctx, r, strand_id)
    accounts.note_waste(ctx, r, offer.tenant, math.max(1, ctx.now - offer.made_at))
  end
end

function visitors.enter(ctx, r, request, holder)
  local use = { tenant = request.tenant, tokens = tokens_of(r, request), started = ctx.now }
  offers.withdraw(ctx, r, request.strand)
  holding.acquire(ctx, r, holder, use.tenant, use.tokens, ctx.rules.lease)
  accounts.note_start(ctx, r, tenant_of(request), use)
  use.in_flight = r.in_use
  write(ctx, r, 'uses', holder, use)
end

function visitors.renew(ctx, r, holder, took_us)
  local use = read(ctx, r, 'uses', holder)
  if use then
    resources.hold(ctx, r, holder, ctx.rules.lease)
    accounts.note_running(ctx, r, use.tenant, use, took_us)
    write(ctx, r, 'uses', holder, use)
  end
end

function visitors.settle(ctx, r, holder, tokens)
  local use = read(ctx, r, 'uses', holder)
  if use and not use.is_settled then
    pace.spend_tokens(ctx, resources.touch(ctx, r), tokens - use.tokens)
    use.tokens, use.is_settled = tokens, true
    accounts.note_tokens(ctx, r, use.tenant, use)
    write(ctx, r, 'uses', holder, use)
  end
end

-- The outcome 'unused' is for a task that did not start after all. Returns true if the holder was a visitor.
function visitors.leave(ctx, r, holder, outcome, took_us, detail)
  local use = read(ctx, r, 'uses', holder)
  if use then
    call('HDEL', keys.resource(ctx, r.name, 'uses'), holder)
    if outcome == 'unused' then
      pace.give_back(ctx, r, use.tokens)
      accounts.give_back(ctx, r, use.tenant, use)
    end
    accounts.note_end(ctx, r, use.tenant, use, took_us)
    holding.release(ctx, r, holder, {
      outcome = outcome, tenant = use.tenant, started = use.started, took_us = took_us,
      in_flight = use.in_flight, detail = detail,
    })
  end
  return use and true
end

-- Whether the tenant would go before the first that waits, even after one more start.
local function stays_next(ctx, r, tenant)
  local first = util.first(keys.resource(ctx, r.name, 'waiters'))
  local own, other = accounts.open(ctx, r, tenant), first and accounts.open(ctx, r, first)
  return other and (own.used + (r.state.usual or 0) / own.weight < other.used
    or r.state.scarce == 'limit' and (own.running + 1) / own.weight < other.running / other.weight)
end

-- For the strand that is next, at a copy which has room or holds it back. Returns true if it got an offer.
function visitors.take_turn(ctx, r, tenant, strand_id)
  local request = read(ctx, r, 'requests', strand_id)
  if request and waiters.held_until(ctx, r, tenant) then
    visitors.wait(ctx, r, request)
    return false
  end
  waiters.remove(ctx, r, tenant, strand_id)
  if request then
    call('HDEL', keys.resource(ctx, r.name, 'requests'), strand_id)
    make_offer(ctx, r, request)
    if stays_next(ctx, r, tenant) then
      r.state.offers[strand_id].leads_until = ctx.now + LEADS_MS
    end
    tell(ctx, r, request, (r.state.weight or r.state.has_callers) and 'first' or 'go')
  end
  return request and true
end

-- A strand that has an offer waits again only once its task has started. If its tenant will still be next
-- then, no other gets an offer for a moment, or room that is freed together would not go by weight.
function visitors.led_until(ctx, r)
  for _, one in pairs(r.state.offers or {}) do
    if one.leads_until and ctx.now < one.leads_until then
      return one.leads_until
    end
  end
end

function visitors.wake(ctx, r, tenant, strand_id)
  local request = read(ctx, r, 'requests', strand_id)
  if request and request.is_asleep then
    visitors.wait(ctx, r, request, r.state.ramp)
  else
    waiters.remove_sleeper(ctx, r, tenant, strand_id)
  end
end

return visitors
