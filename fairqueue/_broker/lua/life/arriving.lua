-- An accepted task on its way into its tenant's lanes.
local member_records = require('records.member')
local tasks = require('records.task')
local usage = require('records.usage')
local charges = require('limits.charges')
local dropping = require('life.dropping')
local runs = require('life.runs')
local waiting = require('life.waiting')

-- Celery stores RETRY just after it has published the retry, over any report that came at once. So a
-- revoked retry is scheduled for this long, and is dropped when it falls due.
local RETRY_STORED_MS = 1000

local arriving = {}

local function is_retry_of_revoked(ctx, task)
  local first = dropping.is_revoked(ctx, task) and tasks.load(ctx, task.id)
  return first and first.state == tasks.RUNNING
end

-- Stores the task, unless it is revoked or would be past its deadline when it falls due.
function arriving.store_or_drop(ctx, t, task)
  if task.deadline > 0 and task.deadline < task.due then
    dropping.drop(ctx, t, task, 'expired')
  elseif ctx.has_revokes and is_retry_of_revoked(ctx, task) then
    task.due = ctx.now + RETRY_STORED_MS
    waiting.store(ctx, t, task)
  elseif dropping.take_revoke(ctx, task) then
    dropping.drop(ctx, t, task, 'revoked')
  else
    waiting.store(ctx, t, task)
  end
end

function arriving.arrive(ctx, t, task)
  if task.item then
    runs.hold_item(ctx, task.item)
  end
  arriving.store_or_drop(ctx, t, task)
end

-- The same for a task that no group has counted. `is_from_quota` says that its cost has been spent there.
function arriving.accept(ctx, t, task, is_from_quota)
  local cost = charges.on_arrival(task)
  t.q.accepted = t.q.accepted + 1
  member_records.adjust(ctx, t, task.member, 'tasks', 1)
  usage.add_tasks(ctx, t.id, charges.has(task, 'is_retry') and 0 or 1, cost)
  charges.note(ctx, t, task, cost, ctx.now, is_from_quota, true)
  arriving.arrive(ctx, t, task)
end

return arriving
