-- Mends what Redis evicted, a little in each sweep, so that a missing key never stops the scheduler.
-- Tasks that were in an evicted key are lost, and counted as 'evicted'.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tenants = require('records.tenant')
local index = require('fairness.index')
local members = require('fairness.members')
local route = require('flow.route')

local call = redis.call

local SETS_OF_HEADS = { 'oldest', 'own-oldest', 'late-at', 'expiry' }

local repair = {}

function repair.shared(ctx)
  -- Layout 1 refuses any higher number here, and layout 2 has keys of its own.
  call('HSETNX', ctx.keys.meta, 'layout', '1')
  if not ctx.has_overrides and call('EXISTS', ctx.keys.overrides) == 1 then
    call('HSET', ctx.keys.meta, 'overrides', '1')
  end
  if not ctx.has_subscriptions and call('EXISTS', ctx.keys.subscriptions) == 1 then
    call('HSET', ctx.keys.meta, '2:subscriptions', '1')
  end
  if not ctx.has_resource_overrides and call('EXISTS', ctx.keys.resource_overrides) == 1 then
    call('HSET', ctx.keys.meta, '2:resource_overrides', '1')
  end
  if call('EXISTS', ctx.keys.revoked) == 1 then
    call('HSET', ctx.keys.meta, '2:revokes', '1')
  elseif ctx.has_revokes then
    call('HDEL', ctx.keys.meta, '2:revokes')
  end
end

-- The tenant's score in one of its queue's sets of heads, by its record, or 0.
local function score_in(t, part)
  local alert, oldest = t.extra.listed_alert, t.listed_oldest
  if part == 'expiry' then
    return t.listed_expiry
  elseif part == 'late-at' then
    return alert and alert > 0 and oldest > 0 and oldest + alert or 0
  end
  return (part == 'own-oldest') == (alert ~= nil) and oldest or 0
end

-- Puts the tenant in every set that its record says it is in. Returns true if any lacked it.
local function relist(t)
  local key, added = t.q.key, 0
  local function list(set, score, none)
    if score and score ~= none then
      added = added + call('ZADD', set, 'NX', string.format('%.17g', score), t.id)
    end
  end
  list(keys.ready(key, ''), t.listed_rank, tenants.UNLISTED)
  for line, account in pairs(t.extra.lines or {}) do
    list(keys.ready(key, line), account.rank, tenants.UNLISTED)
  end
  list(keys.of_queue(key, 'at-share'), t.listed_share, 0)
  for name, claim in pairs(t.extra.claims or {}) do
    list(keys.claim(key, name), claim.rank)
  end
  for _, part in ipairs(SETS_OF_HEADS) do
    list(keys.of_queue(key, part), score_in(t, part), 0)
  end
  list(keys.of_queue(key, 'timers'), t.listed_timer, 0)
  list(keys.of_queue(key, 'debtors'), t.listed_debt, 0)
  return added > 0
end

local function write_off(t, figure, is_a_loss)
  if t[figure] > 0 then
    queues.count(t.q, 'evicted', is_a_loss and t[figure] or 0)
    tenants.adjust(tenants.touch(t), figure, -t[figure])
  end
end

-- `exists` says which of the keys that hold tasks the queue still has.
local function repair_tenant(ctx, t, exists, has_reaped)
  -- Every lapsed lease has been reaped by now, and every other renewed, so these tasks have none.
  if has_reaped and t.running > 0 and ctx.now > t.leased_until + ctx.rules.lease then
    write_off(t, 'running', true)
    t.is_capped, t.is_at_share = false, false
  end
  if not exists.groups then
    write_off(t, 'staged')
    if not exists.schedule then
      write_off(t, 'scheduled', true)
      t.extra.debounce, t.extra.pushback = nil, nil
    end
  end
  if not exists.reports then
    write_off(t, 'unreported')
  end
  if t.queued + t.scheduled + t.staged + t.unreported == 0 then
    write_off(t, 'bytes')
  end
  route.review(ctx, t, 1)
  members.review(ctx, t, 1)
  if not t.is_placed then
    index.place(ctx, t)
  end
  return relist(t)
end

-- Drops the head of an index if its tenant's record does not put it there. Returns true if so.
local function prune(ctx, q, part)
  local key = keys.of_queue(q.key, part)
  local id, score = util.first(key)
  if id and score_in(tenants.peek(ctx, q, id), part) ~= score then
    call('ZREM', key, id)
    relist(q.tenants[id])
    return true
  end
end

-- The tenants that the call has changed must have been placed. Returns true if it found damage, of
-- which there may be more.
function repair.queue(ctx, q, has_reaped)
  local is_damaged = false
  for _, part in ipairs(SETS_OF_HEADS) do
    is_damaged = prune(ctx, q, part) or is_damaged
  end
  q.next_due = util.first_score(keys.of_queue(q.key, 'scheduled'))
  local exists = {
    schedule = q.next_due > 0,
    groups = q.staged + q.scheduled == 0 or ctx.groups or call('EXISTS', ctx.keys.groups) == 1,
    reports = q.unreported == 0
      or call('EXISTS', keys.of_queue(q.key, 'reports'), keys.of_queue(q.key, 'report-leases')) > 0,
  }
  if q.unreported > 0 and exists.reports then
    call('SADD', ctx.keys.reporting, q.name)
  end
  local page = call('HSCAN', q.key, q.repair_cursor, 'COUNT', '3')
  q.repair_cursor = page[1]
  for i = 1, math.min(#page[2], 64), 2 do
    local t = page[2][i] ~= queues.FIELD and tenants.peek(ctx, q, page[2][i])
    if t and repair_tenant(ctx, t, exists, has_reaped) then
      is_damaged, q.wakes = true, true
      q.at_share = call('ZCARD', keys.of_queue(q.key, 'at-share'))
      q.next_timer = util.earlier(q.next_timer, t.listed_timer)
      q.least_debt = util.earlier(q.least_debt, t.listed_debt)
    end
  end
  return is_damaged
end

return repair
