-- Holds tenants whose deferred work is over their rate or quota, when no fetch has a slot to find that out.
-- Otherwise that work would count as late, though no further worker could start it.
local keys = require('call.keys')
local rules = require('call.rules')
local util = require('call.util')
local tenants = require('records.tenant')
local allowance = require('limits.allowance')
local charges = require('limits.charges')
local deferral = require('limits.deferral')
local index = require('fairness.index')
local settings = require('fairness.settings')
local lanes = require('life.lanes')

local call = redis.call

local LOOKED_AT = 3

local deferred = {}

local function hold_if_over(ctx, q, id)
  local t = allowance.is_deferred(ctx, rules.of_tenant(ctx, id)) and tenants.peek(ctx, q, id)
  local task = t and t.held_until == 0 and lanes.first_tasks(ctx, t, 4, {})[1]
  local meters = task and task.is_deferred
    and allowance.open(ctx, id, tenants.settings(ctx, t), charges.has(task, 'is_free'))
  local wait = meters and allowance.wait(meters, task.cost) >= 1 and deferral.wait(ctx, t, meters, task.cost)
  if wait then
    t.held_until, t.since = ctx.now + wait, ctx.now + wait
    settings.note_hold(ctx, q)
  end
  if t then
    index.place(ctx, tenants.touch(t))
  end
  return wait
end

-- Looks at the tenants that are first to be late, and at a few others. Returns true if there may be more.
function deferred.hold_some(ctx, q)
  local has_held = false
  for _, part in ipairs(q.queued > q.held and { 'oldest', 'late-at' } or {}) do
    local key = keys.of_queue(q.key, part)
    local ids = call('ZRANGE', key, '0', util.int(LOOKED_AT - 1))
    for _, id in ipairs(ids[LOOKED_AT] and call('ZRANDMEMBER', key, LOOKED_AT) or {}) do
      ids[#ids + 1] = id
    end
    for _, id in ipairs(ids) do
      has_held = ctx.budget > 0 and hold_if_over(ctx, q, id) or has_held
    end
  end
  return has_held and true
end

return deferred
