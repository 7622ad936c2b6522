-- The upkeep of resources: dead holders, and a pass over every busy key after a change of their rules.
-- The field '2:resource_pass' of `meta` is 'position cursor policy', while there is a pass. Only a caller
-- with that policy takes a step of it, or any caller if that is '-'.
local keys = require('call.keys')
local util = require('call.util')
local workers = require('records.worker')
local callers = require('resources.callers')
local holding = require('resources.holding')
local saving = require('resources.saving')
local visitors = require('resources.visitors')
local serving = require('flow.serving')

local call = redis.call

local PAGE = 16

local copies = {}

-- A caller has no lease but its place among the holders. `alive` is from `upkeep/liveness.lua`.
function copies.reap(ctx, r, alive)
  if alive.was_set_back then
    util.pull_back(r.holders, ctx.now + ctx.rules.lease)
  end
  if r.state.has_callers then
    callers.forget_the_silent(ctx, r, alive)
  end
  -- Callers may come so seldom that each meets a silence. A holder that had lapsed before it is dead.
  local latest = alive.may_reap and ctx.now or alive.silent_since
  for _, holder in ipairs(r.in_use > 0 and latest and util.members_up_to(r.holders, latest, 20) or {}) do
    if workers.is_leased(ctx, holder, latest) then
      -- A task keeps its resource for as long as its lease, which any call of its worker extends.
      call('ZADD', r.holders, util.int(ctx.now + ctx.rules.lease), holder)
    elseif not (ctx.keys.shard and visitors.leave(ctx, r, holder, 'lapsed', 0, '')) then
      holding.release(ctx, r, holder, { outcome = 'lapsed' })
    end
  end
end

function copies.begin_pass(ctx, policy)
  call('HSET', ctx.keys.meta, '2:resource_pass', '1 0 ' .. policy, '2:shared_work_due', '0')
end

function copies.note_policy(ctx)
  if ctx.rules.resources[1] and call('HGET', ctx.keys.meta, '2:resource_policy') ~= ctx.rules.policy then
    call('HSET', ctx.keys.meta, '2:resource_policy', ctx.rules.policy)
    copies.begin_pass(ctx, ctx.rules.policy)
  end
end

-- Returns true if there is more.
function copies.step_pass(ctx)
  local stored = call('HGET', ctx.keys.meta, '2:resource_pass') or ''
  local position, cursor, policy = string.match(stored, '^(%d+) (%d+) (%S+)$')
  if policy ~= '-' and policy ~= ctx.rules.policy then
    return false
  end
  local resource = ctx.rules.resources[tonumber(position)]
  if not resource then
    call('HDEL', ctx.keys.meta, '2:resource_pass')
    return false
  end
  local page = call('ZSCAN', keys.resource(ctx, resource, 'keys'), cursor, 'COUNT', PAGE)
  for i = 1, #page[2], 2 do
    serving.look_at(ctx, page[2][i])
  end
  position = page[1] == '0' and position + 1 or position
  call('HSET', ctx.keys.meta, '2:resource_pass', position .. ' ' .. page[1] .. ' ' .. policy)
  return true
end

-- Returns true if there is more to do now.
function copies.sweep(ctx, alive)
  local has_more = false
  local set_back_at = alive.was_set_back and util.int(alive.set_back_at)
  if set_back_at and call('HGET', ctx.keys.meta, '2:resource_set_back') ~= set_back_at then
    call('HSET', ctx.keys.meta, '2:resource_set_back', set_back_at)
    copies.begin_pass(ctx, '-')
    util.pull_back(ctx.keys.resource_timers, ctx.now)
    saving.note_first_timer(ctx)
  end
  for _, resource in ipairs(ctx.rules.resources) do
    copies.reap(ctx, serving.look_at(ctx, resource), alive)
    local key = keys.resource(ctx, resource, 'keys')
    local due = ctx.budget > 0 and util.members_up_to(key, ctx.now, PAGE) or {}
    for _, name in ipairs(due) do
      copies.reap(ctx, serving.look_at(ctx, name), alive)
    end
    has_more = has_more or #due == PAGE
  end
  if ctx.resource_timer == 0 then
    saving.note_first_timer(ctx) -- Redis may have evicted `meta`.
  end
  return ctx.rules.resources[1] and copies.step_pass(ctx) or has_more
end

return copies
