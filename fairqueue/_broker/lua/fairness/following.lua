-- On a Cluster, a queue's shards keep one virtual time, so that a worker can compare their tenants.
--
-- A shard's clock does not follow its own next tenant, who may be far ahead of another shard's. Workers
-- tell it the least `used` among all shards' next tenants (`across/turns.py`). In the queue's `extra`:
--   base      the common time at which this shard's clock was 0
--   told_at   when it was last told, roughly. After a long silence it runs by itself again.
--   shards    how many there are
--   others    if it may shed: the other shards' queued tasks and waiting tenants
--   has_new_debtors   a newcomer has taken over a debt since it was last told
local util = require('call.util')
local tenants = require('records.tenant')
local choosing = require('fairness.choosing')
local clock = require('fairness.clock')
local index = require('fairness.index')

local min, max = math.min, math.max
local NOTED_EVERY_MS, MOST_STEP, MOST_RELIFTED = 5000, 2 ^ 50, 8

local following = {}

-- A newcomer's debt counts from the clock as it is told now, and not from the older one that it met.
local function relift_newcomers(ctx, q)
  for _ = 1, MOST_RELIFTED do
    local t = choosing.head(ctx, q)
    if not (t and t.extra.inherited) then
      return
    end
    tenants.touch(t).used = max(t.used, q.clock + t.extra.inherited)
    t.extra.inherited, q.most_used = nil, max(q.most_used, t.used)
    q.inherited_until = max(q.inherited_until, t.used)
    index.place(ctx, t)
  end
end

-- A tenant that waited unseen keeps about a second of the fleet's time as credit, and no more. The shard
-- skips the rest, as it would after an outage.
local function furthest(ctx, q, view)
  local head = choosing.head(ctx, q)
  local credit_us = (q.running + view.running + 1) * max(1000000, q.estimate_us)
  return head and max(q.clock, head.used + credit_us * 1000 / head.weight) or q.clock + MOST_STEP
end

-- `view` is what the worker knows of the queue on the other shards, as `scripts/fetch_shard.lua` lists it.
function following.tell(ctx, q, view)
  local extra = q.extra
  if not q.stored or extra.is_rebasing then
    return
  end
  local is_in_step = clock.is_told(ctx, q)
  local wanted = is_in_step and view.clock - extra.base
  if not is_in_step then
    extra.base, extra.shards = view.clock - q.clock, ctx.rules.shards
  elseif wanted > q.clock + 1 then
    -- A step of under a second of one slot needs no look at the head.
    local reached = wanted - q.clock < 1e9 / max(1, q.main_line.weight) and wanted
      or min(wanted, furthest(ctx, q, view))
    clock.move_to(q, reached)
    extra.base = extra.base + wanted - reached
  end
  if not is_in_step or ctx.now - extra.told_at >= NOTED_EVERY_MS
    or util.is_from_the_future(ctx, extra.told_at) then
    extra.told_at = ctx.now
  end
  extra.others = q.rules.target_wait and { view.queued, view.waiting_tenants } or nil
  if view.weight == 0 and q.main_line.count == 0 then
    q.unpaid = 0 -- Nobody is runnable anywhere.
  elseif extra.has_new_debtors then
    extra.has_new_debtors = nil
    relift_newcomers(ctx, q)
  end
end

return following
