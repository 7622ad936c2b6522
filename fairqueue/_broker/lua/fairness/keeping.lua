-- Kept slots: the only reason for which a slot idles while work waits.
--
-- A worker starts a task, from any of its queues, only if that leaves free what its queues keep. Otherwise
-- it starts one that has a claim (`fairness/claims.lua`) on those slots. Everyone else always gets one slot.
local keys = require('call.keys')
local rules = require('call.rules')
local capacity = require('records.capacity')
local tenants = require('records.tenant')
local choosing = require('fairness.choosing')
local claims = require('fairness.claims')
local clock = require('fairness.clock')
local queues = require('records.queue')

local call, min, max = redis.call, math.min, math.max

local PASSES_EVERY_MS = '250'

local keeping = {}

local function has_less_room(a, b)
  return a.room < b.room
end

-- `text` is the worker's slots, and then its queues that keep some, joined by spaces. `ended` is how many of
-- its leases the call has ended. Returns each queue's slots (`records/capacity.lua`), the fewest first.
-- On a Cluster its leases are on many shards, so it says how many it has `held`.
function keeping.open(ctx, worker_id, text, ended, held)
  local room, names = string.match(text, '^(%d+)(.*)$')
  local leases = held or max(0, call('HLEN', keys.leases(ctx, worker_id)) - 1 - ended)
  local found, budget = {}, ctx.budget
  for name in string.gmatch(names, '%S+') do
    local q = queues.load(ctx, name)
    found[#found + 1] = capacity.load(q, worker_id, tonumber(room), max(0, room - leases))
    if q.rules.kept then
      claims.follow_caller(ctx, q)
    end
  end
  ctx.budget = budget -- Or a worker with very many such queues could start nothing.
  table.sort(found, has_less_room)
  return found
end

-- The same on a Cluster, from what the worker knows of each queue: name, room, free, own_free, and
-- `elsewhere`, the running tasks of each claim on the other shards.
function keeping.open_across(ctx, all_slots)
  local budget = ctx.budget
  for _, slots in ipairs(all_slots) do
    slots.q = queues.load(ctx, slots.name)
    if slots.q.rules.kept then
      claims.follow_caller(ctx, slots.q)
    end
  end
  ctx.budget = budget
  table.sort(all_slots, has_less_room)
  return all_slots
end

local function running_under(slots, name)
  return claims.totals(slots.q, name).running + (slots.elsewhere and slots.elsewhere[name] or 0)
end

local function slots_of(worker, q)
  for _, slots in ipairs(worker.kept) do
    if slots.q == q then
      return slots
    end
  end
  return { q = q }
end

local function add_wants(wants, slots)
  local kept = slots.q.rules.kept
  if kept then
    wants.headroom, wants.reserved = wants.headroom + kept.headroom, wants.reserved + kept.all_reserved
    local names = slots.q.extra.claims or {}
    for name in pairs(slots.elsewhere and rules.merge(names, slots.elsewhere) or names) do
      local running = running_under(slots, name)
      local used = min(kept.reserved[name] or 0, running)
      wants.reserved = wants.reserved - used
      wants.in_use = wants.in_use + (name == claims.HEADROOM and running or used)
    end
  end
end

-- Whether any task may have the worker's next slot, and whether a newcomer's may. A queue's free slots must
-- also cover those of its worker's queues that have no more slots than it, since they may be the same ones.
function keeping.is_open(all_slots)
  local wants, is_open, has_headroom = { reserved = 0, headroom = 0, in_use = 0 }, true, true
  for i, slots in ipairs(all_slots) do
    add_wants(wants, slots)
    local is_last_of_its_size = not all_slots[i + 1] or all_slots[i + 1].room > slots.room
    if is_last_of_its_size and slots.room - slots.free > wants.in_use then
      is_open = is_open and slots.free > wants.reserved + wants.headroom
      has_headroom = has_headroom and slots.free > wants.reserved
    end
  end
  return is_open, has_headroom
end

local function first_with_reservation(ctx, q, slots)
  local best
  for name in pairs(q.extra.claims or {}) do
    local t = running_under(slots, name) < (q.rules.kept.reserved[name] or 0) and claims.first(ctx, q, name)
    best = t and not (best and clock.rank(best) <= clock.rank(t)) and t or best
  end
  if best then
    -- Time in its own slots is no debt, which would otherwise grow for as long as it has them.
    tenants.touch(best).used = min(best.used, max(q.clock, q.lifted))
  end
  return best
end

local function first_newcomer(ctx, q, worker)
  local t = claims.first(ctx, q, claims.NEW)
  -- A stream of new ids would get every slot that ends. Past the headroom, one in debt waits for its turn.
  if t and running_under(slots_of(worker, q), claims.HEADROOM) >= q.rules.kept.headroom
    and t.used > max(q.clock, q.lifted) then
    return choosing.next_tenant(ctx, q, worker)
  elseif t then
    tenants.touch(t).extra.is_in_headroom = true
  end
  return t
end

-- As `choosing.next_tenant`, for a worker that has `kept` slots.
function keeping.next_tenant(ctx, q, worker)
  local is_open, has_headroom = keeping.is_open(worker.kept)
  if is_open then
    return choosing.next_tenant(ctx, q, worker)
  end
  local t = q.rules.kept
    and (first_with_reservation(ctx, q, slots_of(worker, q))
      or has_headroom and first_newcomer(ctx, q, worker))
  q.is_kept_back = not t
  return t or nil
end

-- Whether to pass on the wake-up for a queue that this worker may not serve now, since one with other queues
-- might. It does so seldom, or such workers would wake each other for ever.
function keeping.passes_on(ctx, q, worker)
  local is_same_for_all = q.rules.kept and not worker.kept[2]
  return q.queued > q.held and not is_same_for_all
    and call('SET', keys.passed_on(ctx, worker.id), '1', 'NX', 'PX', PASSES_EVERY_MS) ~= false
end

return keeping
