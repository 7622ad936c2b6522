-- The strands (`flow/strands.lua`) that wait for a copy, by tenant.
--   waiters, waiters:TENANT     tenants by what they have used, and each one's strands by their places
--   sleepers, sleepers:TENANT   the same for those that are held back until a time, by that time
-- In the copy's state:
--   weight      that of the waiting tenants together, while there are any
--   wakes_at    no later than the first sleeper's time, while there are any
--   wakes_all   the sleepers' times are void
--   queue       that of the last strand to come
--   has_queues  strands of several queues have waited since the copy was idle
local keys = require('call.keys')
local util = require('call.util')
local accounts = require('resources.accounts')
local resources = require('resources.resource')

local call, int, max = redis.call, util.int, math.max

-- How many of the first tenants are compared by the slots that they hold.
local COMPARED = 4
-- What a tenant is owed outlasts a moment in which it did not wait, up to this much of the copy's capacity.
local MOST_CREDIT_S = 1

local waiters = {}

local function key_of(ctx, r, part, tenant)
  return keys.resource(ctx, r.name, tenant and part .. ':' .. tenant or part)
end

-- `is_backlogged` says that the strand has only just had its last task started, and keeps all its credit.
function waiters.add(ctx, r, t, strand_id, place, is_backlogged)
  local state, account = resources.touch(ctx, r).state, accounts.open(ctx, r, t.id)
  accounts.set_weight(ctx, r, t.id, t.weight)
  if not (account.is_waiting or is_backlogged) then
    account.used = max(account.used, (state.clock or 0) - MOST_CREDIT_S / t.weight)
  end
  call('ZADD', key_of(ctx, r, 'waiters', t.id), int(place), strand_id)
  local is_new = call('ZADD', key_of(ctx, r, 'waiters'), string.format('%.14g', account.used), t.id) == 1
  state.weight = is_new and (state.weight or 0) + t.weight or state.weight or t.weight
  state.has_queues = state.has_queues or state.queue and state.queue ~= t.q.name or nil
  account.is_waiting, state.queue = true, t.q.name
end

local function remove_tenant(ctx, r, tenant)
  local state, account, key = r.state, accounts.open(ctx, r, tenant), key_of(ctx, r, 'waiters')
  account.is_waiting = nil
  if call('ZREM', key, tenant) == 1 then
    state.weight = call('EXISTS', key) == 1 and max(0, (state.weight or 0) - account.weight) or nil
  end
end

function waiters.remove(ctx, r, tenant, strand_id)
  local key = key_of(ctx, resources.touch(ctx, r), 'waiters', tenant)
  call('ZREM', key, strand_id)
  if call('EXISTS', key) == 0 then
    remove_tenant(ctx, r, tenant)
  end
end

function waiters.has_other_than(ctx, r, tenant)
  local first = r.state.weight and call('ZRANGE', key_of(ctx, r, 'waiters'), '0', '1') or {}
  return first[2] ~= nil or first[1] ~= nil and first[1] ~= tenant
end

-- As `fairness/choosing.lua` does for a queue, so that long calls cannot take all of a copy's slots.
local function first_below_share(ctx, r, tenants)
  local held, slots, weight = {}, 1, 0
  for _, tenant in ipairs(tenants) do
    local account = accounts.open(ctx, r, tenant)
    held[tenant], weight = account.running, weight + account.weight
    for _, offer in pairs(r.state.offers or {}) do
      held[tenant] = held[tenant] + (offer.tenant == tenant and 1 or 0)
    end
    slots = slots + held[tenant]
  end
  for _, tenant in ipairs(tenants) do
    if held[tenant] / r.accounts[tenant].weight < slots / weight * (1 - 1e-9) then
      return tenant
    end
  end
  return tenants[1]
end

-- The strand that is next, and its tenant. Nothing if there is none, or Redis has evicted a key.
function waiters.first(ctx, r)
  local most = r.state.scarce == 'limit' and COMPARED or 1
  local tenants = call('ZRANGE', key_of(ctx, r, 'waiters'), '0', int(most - 1))
  if not tenants[1] then
    r.state.weight = nil
    return nil
  end
  if not resources.stopped_until(ctx, r) then
    accounts.move_clock_to(r, accounts.open(ctx, r, tenants[1]))
  end
  local tenant = tenants[2] and first_below_share(ctx, r, tenants) or tenants[1]
  local strand_id = call('ZRANGE', key_of(ctx, r, 'waiters', tenant), '0', '0')[1]
  if not strand_id then
    remove_tenant(ctx, r, tenant)
  end
  return strand_id, tenant
end

-- Until when the tenant's work counts as held: by its own failures, or by those of the copy's key.
function waiters.held_until(ctx, r, tenant)
  return accounts.held_until(ctx, r, tenant) or r.keyed_of and resources.stopped_until(ctx, r) or nil
end

function waiters.add_sleeper(ctx, r, t, strand_id, place, wakes_at)
  local state = resources.touch(ctx, r).state
  call('ZADD', key_of(ctx, r, 'sleepers', t.id), int(place), strand_id)
  call('ZADD', key_of(ctx, r, 'sleepers'), int(wakes_at), t.id)
  state.wakes_at, state.queue = util.earlier(state.wakes_at, wakes_at), t.q.name
end

function waiters.remove_sleeper(ctx, r, tenant, strand_id)
  local key = key_of(ctx, resources.touch(ctx, r), 'sleepers', tenant)
  call('ZREM', key, strand_id)
  if call('EXISTS', key) == 0 then
    call('ZREM', key_of(ctx, r, 'sleepers'), tenant)
    r.state.wakes_at = select(2, util.first(key_of(ctx, r, 'sleepers')))
  end
end

function waiters.wake_tenant(ctx, r, tenant)
  if r.state.wakes_at and call('ZADD', key_of(ctx, r, 'sleepers'), 'XX', 'CH', int(ctx.now), tenant) == 1 then
    r.state.wakes_at = ctx.now
  end
end

-- A strand whose time has come, and its tenant. While `wakes_at` is due, there may be more.
function waiters.next_to_wake(ctx, r)
  local state, key = r.state, key_of(ctx, r, 'sleepers')
  if state.wakes_all and not util.pull_back(key, ctx.now) then
    state.wakes_all = nil
  end
  local tenant, at = util.first(key)
  state.wakes_at = at
  if not tenant or at > ctx.now then
    return nil
  end
  local held_until = waiters.held_until(ctx, r, tenant)
  local strand_id = call('ZRANGE', key_of(ctx, r, 'sleepers', tenant), '0', '0')[1]
  if not strand_id then
    call('ZREM', key, tenant)
  elseif held_until then
    call('ZADD', key, int(held_until), tenant)
    state.wakes_all = nil
    return nil
  end
  return strand_id, tenant
end

return waiters
