-- Tasks that end without running: expired or revoked.
local util = require('call.util')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local members = require('fairness.members')
local lanes = require('life.lanes')
local reports = require('life.reports')
local runs = require('life.runs')
local trace = require('life.trace')

local call = redis.call

-- As long as Celery's own workers remember a revoke.
local REVOKE_KEPT_MS = 3 * 3600000

local dropping = {}

-- For a task that is in no lane, schedule or lease. `outcome` is 'expired' or 'revoked'.
function dropping.drop(ctx, t, task, outcome)
  if ctx.trace_channel and outcome == 'expired' then
    trace.record(ctx, task)
  end
  queues.count(t.q, outcome)
  reports.add_task(ctx, t, task, outcome)
  if task.item then
    runs.release_item(ctx, task.item, 'n')
  end
  ctx.budget = ctx.budget - 1
end

-- `of` is a task, or a lane for the task at its head.
function dropping.is_overdue(ctx, q, of)
  local max_wait = q.rules.max_wait
  return of.deadline > 0 and ctx.now > of.deadline or max_wait and ctx.now - of.due > max_wait
end

local function first_overdue_lane(ctx, t)
  for name, lane in pairs(t.lanes) do
    if dropping.is_overdue(ctx, t.q, lane) then
      return name
    end
  end
end

-- Returns false if the head was not overdue after all.
local function drop_head(ctx, holder, name)
  local t, task = holder.tenant or holder, lanes.pop(ctx, holder, name, 'LPOP')
  if task and dropping.is_overdue(ctx, t.q, task) then
    dropping.drop(ctx, t, task, 'expired')
  elseif task then
    lanes.put_back(ctx, t, task, 'LPUSH') -- Redis has evicted a key, and the lane's head was not known.
    return false
  end
  return true
end

local function drop_heads_of_member(ctx, t, name)
  local deadline, m = t.lanes[name].deadline
  if deadline > 0 and ctx.now > deadline then
    m = members.most_urgent(ctx, t)
  else
    m = members.oldest(ctx, t, name)
  end
  if m then
    dropping.drop_expired_heads(ctx, m)
  end
  members.place(ctx, t)
  ctx.budget = ctx.budget - 1
end

-- `holder` is a tenant, or one of its members.
function dropping.drop_expired_heads(ctx, holder)
  local name = first_overdue_lane(ctx, holder)
  while name and ctx.budget > 0 do
    if tenants.is_lane_of_members(name) then
      drop_heads_of_member(ctx, holder, name)
    elseif not drop_head(ctx, holder, name) then
      return
    end
    name = first_overdue_lane(ctx, holder)
  end
end

-- For an id whose task is running, or has not arrived. It ends the next task of that id to join a queue.
function dropping.remember_revoke(ctx, id)
  call('ZADD', ctx.keys.revoked, util.int(ctx.now + REVOKE_KEPT_MS), id)
  call('HSET', ctx.keys.meta, '2:revokes', '1')
  ctx.has_revokes = true
end

-- Whether the task's id was revoked while no task with it waited.
function dropping.is_revoked(ctx, task)
  local kept_until = ctx.has_revokes and call('ZSCORE', ctx.keys.revoked, tasks.id_of(task))
  return kept_until and ctx.now <= tonumber(kept_until)
end

-- The same, but true only once.
function dropping.take_revoke(ctx, task)
  return ctx.has_revokes and dropping.is_revoked(ctx, task)
    and call('ZREM', ctx.keys.revoked, tasks.id_of(task)) == 1
end

-- Returns true if there may be more.
function dropping.forget_old_revokes(ctx, most)
  local ids = util.members_up_to(ctx.keys.revoked, ctx.now, most)
  if ids[1] then
    call('ZREM', ctx.keys.revoked, unpack(ids))
  end
  return #ids == most
end

return dropping
