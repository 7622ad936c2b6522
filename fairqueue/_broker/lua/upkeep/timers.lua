-- What time does to a queue: scheduled tasks fall due, held tenants wake, and heads expire.
local keys = require('call.keys')
local util = require('call.util')
local tenants = require('records.tenant')
local shedding = require('limits.shedding')
local index = require('fairness.index')
local dropping = require('life.dropping')
local waiting = require('life.waiting')
local passes = require('upkeep.passes')

local call = redis.call

local timers = {}

local function wake_tenants(ctx, q, reserve)
  local key = keys.of_queue(q.key, 'timers')
  while q.next_timer > 0 and q.next_timer <= ctx.now and ctx.budget > reserve do
    local id, at = util.first(key)
    q.next_timer = at or 0
    if id and at <= ctx.now then
      local t = tenants.load(ctx, q, id)
      call('ZREM', key, id)
      t.held_until, t.listed_timer = 0, 0
      if t.extra.shed_until and t.extra.shed_until <= ctx.now then
        shedding.reset(t)
      end
    end
  end
end

-- The next time at which `catch_up` has something to do, or 0.
function timers.next_at(ctx, q)
  return q.extra.is_rebasing and ctx.now or util.earlier(q.next_due, q.next_timer)
end

-- Spends at most half of what is left of the budget, so that a fetch can still start work.
function timers.catch_up(ctx, q)
  local at = timers.next_at(ctx, q)
  if at > 0 and at <= ctx.now then
    local reserve = ctx.budget / 2
    waiting.move_due(ctx, q, reserve)
    wake_tenants(ctx, q, reserve)
    if q.extra.is_rebasing then
      passes.step(ctx, q)
    end
  end
  index.place_changed(ctx, q)
end

local function expire_by(ctx, q, part, latest)
  local ids = util.members_up_to(keys.of_queue(q.key, part), latest, 16)
  for _, id in ipairs(ids) do
    if ctx.budget > 0 then
      local t = tenants.load(ctx, q, id)
      dropping.drop_expired_heads(ctx, t)
      index.place(ctx, t)
    end
  end
  return ids[1] ~= nil
end

-- For when every slot is busy, and no fetch meets the heads. Returns true if there may be more.
function timers.expire_heads(ctx, q)
  local found = expire_by(ctx, q, 'expiry', ctx.now - 1)
  for _, part in ipairs(q.rules.max_wait and { 'oldest', 'own-oldest' } or {}) do
    found = expire_by(ctx, q, part, ctx.now - q.rules.max_wait - 1) or found
  end
  return found
end

return timers
