-- A queue's record. It is the field '*', which no tenant can be, in the hash that holds its tenants.
-- A call reads it once, and `life/commit.lua` writes it once.
local keys = require('call.keys')
local packing = require('call.packing')
local rules = require('call.rules')
local util = require('call.util')
local memory = require('records.memory')
local usage = require('records.usage')

local call, pack, unpack = redis.call, packing.pack, packing.unpack

-- The front is all that `life/appending.lua` reads or changes.
local FRONT = '<dddddddddBs'
local FORMAT = FRONT .. string.rep('d', 25) .. 'BBsss'

local FIELD = '*'

local queues = { FIELD = FIELD }

local function blank(name, key)
  return {
    -- The sums of its tenants' counts.
    queued = 0, scheduled = 0, staged = 0, unreported = 0, running = 0, bytes = 0, gaps = 0,
    -- Queued tasks that are held; tenants with queued tasks; tenants that are at their share.
    held = 0, waiting_tenants = 0, at_share = 0,
    -- The tenants that can start a task which is no suspect: their number, weights and running tasks.
    main_line = { count = 0, weight = 0, running = 0 },
    -- The tenants that have a task running and can start no other: their number and weights.
    bystanders = 0, bystander_weight = 0,
    -- Virtual time, as `fairness/clock.lua` explains it, and the estimate for a tenant that has none.
    clock = 0, lifted = 0, most_used = 0, epoch = 0, estimate_us = 0,
    -- What tenants left unpaid, as `fairness/newcomers.lua` explains it.
    unpaid = 0, unpaid_until = 0, usual_debt = 0, inherited_until = 0, median_us = 0,
    -- No later than the first score in `scheduled`, `timers` and `debtors`.
    next_due = 0, next_timer = 0, least_debt = 0,
    -- The last task's number, and the totals that every task changes. The hash `counts` has the others.
    seq = 0, accepted = 0, succeeded = 0, busy_us = 0,
    -- The last start, the last publish, and the fingerprint of that producer's policy.
    started_at = 0, produced_at = 0, producer_policy = '',
    -- The policy that the last pass over the tenants was for, and the cursor of `upkeep/repair.lua`.
    rechecked_for = '', repair_cursor = '0',
    -- `is_busy` is true while the queue is in the set `busy`, which gets it swept.
    is_paused = false, has_new_reports = false, is_busy = false,
    -- Fields that few queues have, stored as JSON. A new one needs no migration.
    --   lines  like `main_line` for each other line
    --   shift  what the last rebase took off the clock
    --   pass   the cursor of a pass over the tenants; `is_rebasing` if a rebase began it
    --   kept_by, claims   see `fairness/claims.lua`
    --   base, told_at, shards, others, has_new_debtors   see `fairness/following.lua`
    extra = {},

    name = name, key = key, stored = false,
  }
end

-- The fields that last for one call.
local function begin_call(ctx, q, shelf)
  q.rules, q.shelf = ctx.rules and rules.of_queue(ctx, q.name), shelf
  -- Tenants that were read, by id, and those that may have changed.
  q.tenants, q.changed = {}, {}
  -- What to add to `counts`, whether to wake a worker, and whether the clock has been advanced.
  q.counts, q.wakes, q.is_clock_fresh = false, false, false
  -- What a fetch found: nothing to start, work that another worker can take, or only kept slots.
  q.is_dry, q.has_work_for_others, q.is_kept_back = false, false, false
end

local function parse(q, stored)
  local main = q.main_line
  local paused, has_new_reports, is_busy, extra
  q.queued, q.scheduled, q.staged, q.unreported, q.gaps, q.bytes, q.seq, q.accepted, q.produced_at,
    is_busy, q.producer_policy,
    q.running, q.held, q.waiting_tenants, q.at_share, main.count, main.weight, main.running,
    q.bystanders, q.bystander_weight, q.clock, q.lifted, q.most_used, q.epoch, q.estimate_us,
    q.unpaid, q.unpaid_until, q.usual_debt, q.inherited_until, q.next_due, q.next_timer, q.least_debt,
    q.median_us, q.succeeded, q.busy_us, q.started_at,
    paused, has_new_reports, q.rechecked_for, q.repair_cursor, extra = unpack(FORMAT, stored)
  q.is_paused, q.has_new_reports, q.is_busy = paused == 1, has_new_reports == 1, is_busy == 1
  q.stored = stored
  if extra ~= '' then
    q.extra = cjson.decode(extra)
  end
end

function queues.pack(q)
  local main = q.main_line
  return pack(FORMAT,
    q.queued, q.scheduled, q.staged, q.unreported, q.gaps, q.bytes, q.seq, q.accepted, q.produced_at,
    q.is_busy and 1 or 0, q.producer_policy,
    q.running, q.held, q.waiting_tenants, q.at_share, main.count, main.weight, main.running,
    q.bystanders, q.bystander_weight, q.clock, q.lifted, q.most_used, q.epoch, q.estimate_us,
    q.unpaid, q.unpaid_until, q.usual_debt, q.inherited_until, q.next_due, q.next_timer, q.least_debt,
    q.median_us, q.succeeded, q.busy_us, q.started_at,
    q.is_paused and 1 or 0, q.has_new_reports and 1 or 0, q.rechecked_for, q.repair_cursor,
    next(q.extra) and cjson.encode(q.extra) or '')
end

-- A stored record with one more queued task of this size; that task's `seq`; and the tasks and the bytes
-- that the queue then holds at most. Nil if the queue is not being swept.
function queues.with_one_more(ctx, stored, size)
  local queued, scheduled, staged, unreported, gaps, bytes, seq, accepted, _, is_busy, _, rest_at =
    unpack(FRONT, stored)
  if is_busy == 1 then
    queued, bytes, seq = queued + 1, bytes + size, seq % 1e12 + 1
    local front = pack(FRONT, queued, scheduled, staged, unreported, gaps, bytes, seq, accepted + 1, ctx.now,
      is_busy, ctx.rules.policy)
    return front .. string.sub(stored, rest_at), seq, queued + scheduled + staged + unreported + gaps, bytes
  end
end

-- `tenant` is optional: one that the caller will load next, which then takes no command of its own.
function queues.load(ctx, name, tenant)
  local q = ctx.queues[name]
  if q then
    return q
  end
  local key = keys.queue(ctx, name)
  local stored, stored_tenant
  if tenant then
    local both = call('HMGET', key, FIELD, tenant)
    stored, stored_tenant = both[1], both[2]
  else
    stored = call('HGET', key, FIELD)
  end
  local shelf = memory.shelf_of(key)
  q = memory.take(shelf, FIELD, stored)
  if not q then
    q = blank(name, key)
    if stored then
      parse(q, stored)
    end
  end
  begin_call(ctx, q, shelf)
  q.read_ahead_id, q.read_ahead = tenant or false, stored_tenant or false
  ctx.queues[name] = q
  ctx.budget = ctx.budget - 1
  return q
end

function queues.count(q, counter, by)
  q.counts = q.counts or {}
  q.counts[counter] = (q.counts[counter] or 0) + (by or 1)
end

local RECENT_MS = 360000

-- Adds to this minute's figure of each tenant in `amounts`. The member '*' is the whole queue.
function queues.count_recent(ctx, queue_key, figure, amounts)
  local key, total = keys.recent(queue_key, figure, ctx.now), 0
  for tenant, amount in pairs(amounts) do
    call('ZINCRBY', key, util.int(amount), tenant)
    total = total + amount
  end
  if total > 0 and tonumber(call('ZINCRBY', key, util.int(total), '*')) == total then
    call('PEXPIRE', key, util.lifetime(ctx, RECENT_MS))
  end
end

function queues.count_refusals(ctx, name, tenant, reason, by)
  local q = queues.load(ctx, name)
  queues.count(q, 'refused:' .. reason, by)
  queues.count_recent(ctx, q.key, 'refused', { [tenant] = by })
  usage.add(ctx, tenant, 'refused', by)
end

return queues
