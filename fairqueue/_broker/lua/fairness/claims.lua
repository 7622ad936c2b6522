-- Which tenants have a claim on the slots that their queue keeps. A claim is named
--   'p:PLAN', 't:TENANT'   for a reservation
--   'new'                  for the first task of a tenant that had nothing running or waiting
--   'headroom'             for such a task while it runs in a slot that no other could have had
--
-- In a tenant's `extra`, `claims` has for each: `running`, and `rank` if it can start a task. That is its
-- score in the claim's sorted set. In the queue's, it has for each: `running`, and how many are `ready`.
--
-- A producer's policy may lack the reservations. So all calls go by the policy of the queue's workers, which
-- is `kept_by` in the queue's `extra`.
local keys = require('call.keys')
local rules = require('call.rules')
local tenants = require('records.tenant')
local clock = require('fairness.clock')

local call, max = redis.call, math.max

local NONE = { running = 0, ready = 0 }

local claims = { NEW = 'new', HEADROOM = 'headroom' }

-- For a worker that keeps slots in the queue. The tenants are judged again if its policy is another.
function claims.follow_caller(ctx, q)
  local kept_by = q.extra.kept_by
  if not (kept_by and kept_by.policy == ctx.rules.policy) then
    q.extra.kept_by = { policy = ctx.rules.policy, digest = ctx.rules.digest }
    q.extra.pass = q.extra.pass or '0'
  end
end

-- What the queue keeps, and the tenant's plan.
local function rules_for(ctx, t)
  local kept_by = t.q.extra.kept_by
  local top = kept_by and kept_by.policy ~= ctx.rules.policy and rules.open(ctx, kept_by.digest)
  if top then
    local of_workers = { rules = top, keys = ctx.keys, has_overrides = ctx.has_overrides }
    return rules.of_queue(of_workers, t.q.name).kept, rules.of_tenant(of_workers, t.id).plan
  end
  return t.q.rules.kept, tenants.settings(ctx, t).plan
end

local function claims_of(ctx, t, was_quiet)
  local found, kept, plan = {}, rules_for(ctx, t)
  local rank = t.is_in_main_line and math.floor(clock.rank(t)) or nil
  for _, name in ipairs(kept and (rank or t.running > 0) and { 't:' .. t.id, plan and 'p:' .. plan } or {}) do
    found[name] = kept.reserved[name] and { running = t.running, rank = rank } or nil
  end
  local is_new = was_quiet or t.extra.claims and t.extra.claims[claims.NEW]
  if kept and kept.headroom > 0 and is_new and t.queued > 0 and t.running == 0 then
    found[claims.NEW] = { running = 0, rank = rank }
  end
  t.extra.is_in_headroom = t.running > 0 and t.extra.is_in_headroom or nil
  found[claims.HEADROOM] = t.extra.is_in_headroom and { running = 1 }
  return found
end

local function change(t, name, old, new)
  local q = t.q
  local totals = q.extra.claims[name] or NONE
  local running = max(0, totals.running + new.running - old.running)
  local ready = max(0, totals.ready + (new.rank and 1 or 0) - (old.rank and 1 or 0))
  q.extra.claims[name] = running + ready > 0 and { running = running, ready = ready } or nil
  if new.rank and new.rank ~= old.rank then
    call('ZADD', keys.claim(q.key, name), string.format('%d', new.rank), t.id)
    q.wakes = q.wakes or not old.rank
  elseif old.rank and not new.rank then
    call('ZREM', keys.claim(q.key, name), t.id)
  end
end

-- For a tenant that has just been placed. `was_quiet` says that it had nothing running or waiting before.
function claims.place(ctx, t, was_quiet)
  local of_queue, old, new = t.q.extra, t.extra.claims or {}, claims_of(ctx, t, was_quiet)
  of_queue.claims = of_queue.claims or {}
  for name, claim in pairs(old) do
    if not new[name] then
      change(t, name, claim, NONE)
    end
  end
  for name, claim in pairs(new) do
    change(t, name, old[name] or NONE, claim)
  end
  t.extra.claims, of_queue.claims = next(new) and new or nil, next(of_queue.claims) and of_queue.claims or nil
end

function claims.totals(q, name)
  return q.extra.claims and q.extra.claims[name] or NONE
end

-- The tenant with the least rank among those that have this claim and can start a task.
function claims.first(ctx, q, name)
  while claims.totals(q, name).ready > 0 and ctx.budget > 0 do
    local id = call('ZRANGE', keys.claim(q.key, name), '0', '0')[1]
    local t = id and tenants.peek(ctx, q, id)
    local claim = t and t.extra.claims and t.extra.claims[name]
    if not t or claim and claim.rank then
      return t
    end
    call('ZREM', keys.claim(q.key, name), id) -- Redis has evicted the record.
  end
end

return claims
