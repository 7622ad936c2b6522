-- Layout 1's keys and records, as far as taking work out of them needs. Its workers may still run, so
-- every change here leaves its records and counts as its own scripts would.
--   q:Q             JSON: queued, scheduled, running, held, bytes, waiting_tenants, next_timer, paused
--   q:Q:tenants     JSON for each: queued, scheduled, running, bytes, reserved, paused, capped, held_until,
--                   since, and `lanes` with each one's size and its head's due, seq and deadline
--   q:Q:lane:T:L    tasks as `records/task_text.lua` has them, without the queue, tenant and lane
--   q:Q:scheduled   a sequence number and a space, and then that text whole
-- Its sorted sets may name a tenant wrongly for a while: its sweeps mend them.
local tenants = require('records.tenant')
local arriving = require('life.arriving')
local dropping = require('life.dropping')
local ending = require('life.ending')

local call, max = redis.call, math.max

local layout1 = {}

function layout1.key(ctx, name)
  return ctx.keys.shared .. name
end

-- `state` is nil if layout 1 has no such queue.
function layout1.load_queue(ctx, name)
  ctx.old_queues = ctx.old_queues or {}
  if not ctx.old_queues[name] then
    local key = layout1.key(ctx, 'q:' .. name)
    local stored = call('GET', key)
    local state = stored and cjson.decode(stored) or nil
    ctx.old_queues[name] = { name = name, key = key, state = state, tenants = {} }
  end
  return ctx.old_queues[name]
end

local function is_held(state)
  return state.paused or state.held_until
end

function layout1.load_tenant(ctx, old, id)
  if not old.tenants[id] then
    local stored = call('HGET', old.key .. ':tenants', id)
    local state = stored and cjson.decode(stored)
      or { queued = 0, scheduled = 0, running = 0, bytes = 0, reserved = 0, lanes = {} }
    old.tenants[id] = {
      old = old, id = id, state = state, exists = stored and true,
      held_before = is_held(state) and state.queued or 0, was_waiting = state.queued > 0,
    }
    ctx.budget = ctx.budget - 3
  end
  return old.tenants[id]
end

function layout1.adjust(tenant, figure, by)
  local queue = tenant.old.state
  tenant.state[figure] = max(0, tenant.state[figure] + by)
  if queue then
    queue[figure] = max(0, queue[figure] + by)
  end
end

-- Takes the tenant out of the sets that a fetch reads for this lane.
function layout1.unlist(tenant, lane)
  for _, set in ipairs({ ':rank:', ':used:', ':turn-rank:', ':turn-used:' }) do
    call('ZREM', tenant.old.key .. set .. string.sub(lane, 2), tenant.id)
  end
end

-- Counts the task as accepted by layout 2, and no longer by layout 1. Returns its tenant there.
function layout1.hand_over(ctx, task)
  local t = tenants.owner_of(ctx, task)
  call('HINCRBY', layout1.load_queue(ctx, task.queue).key .. ':counts', 'accepted', -1)
  t.q.accepted = t.q.accepted + 1
  return t
end

-- Whether layout 1 had the task revoked. It says so once.
function layout1.take_revoke(ctx, task)
  local key = layout1.key(ctx, 'revoked')
  local reaches = call('ZSCORE', key, task.id)
  return reaches and call('ZREM', key, task.id) == 1 and task.due <= tonumber(reaches)
end

-- For a waiting task that has been taken out of layout 1.
function layout1.store(ctx, task)
  local t = layout1.hand_over(ctx, task)
  ending.mark_if_suspect(ctx, task)
  if layout1.take_revoke(ctx, task) then
    dropping.drop(ctx, t, task, 'revoked')
  else
    arriving.store_or_drop(ctx, t, task)
  end
  ctx.budget = ctx.budget - 1 - task.size / 4096
end

local function save_tenant(tenant)
  local old, state = tenant.old, tenant.state
  if old.state then
    old.state.held = max(0, old.state.held - tenant.held_before + (is_held(state) and state.queued or 0))
    if tenant.was_waiting and state.queued == 0 then
      old.state.waiting_tenants = max(0, old.state.waiting_tenants - 1)
    end
  end
  if state.queued == 0 then
    call('ZREM', old.key .. ':oldest', tenant.id)
    call('ZREM', old.key .. ':expiry', tenant.id)
  end
  if state.queued + state.scheduled + state.running > 0 then
    call('HSET', old.key .. ':tenants', tenant.id, cjson.encode(state))
  elseif tenant.exists then
    call('HDEL', old.key .. ':tenants', tenant.id)
    for _, set in ipairs({ ':timers', ':shed', ':debtors' }) do
      call('ZREM', old.key .. set, tenant.id)
    end
  end
end

function layout1.save(ctx)
  for _, old in pairs(ctx.old_queues or {}) do
    for _, tenant in pairs(old.tenants) do
      save_tenant(tenant)
    end
    if old.state then
      call('SET', old.key, cjson.encode(old.state))
    end
  end
  ctx.old_queues = nil
end

return layout1
