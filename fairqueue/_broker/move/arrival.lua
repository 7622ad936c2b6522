-- Stores the tasks that `move/departure.lua` took out of another store. It refuses and charges nothing.
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local charges = require('limits.charges')
local locks = require('flow.locks')
local route = require('flow.route')
local dropping = require('life.dropping')
local lanes = require('life.lanes')
local reports = require('life.reports')
local waiting = require('life.waiting')
local held_keys = require('move.held_keys')

local arrival = {}

-- Lets in what has fallen due, which is ahead of an ordered task. Returns true if some is left.
function arrival.is_behind(ctx, record)
  local task = tasks.parse(false, record)
  if not locks.id_of(task, tasks.AT_ORDER) then
    return false
  end
  local q = queues.load(ctx, task.queue)
  ctx.budget = math.max(ctx.budget, 4)
  waiting.move_due(ctx, q, 0)
  return q.next_due > 0 and q.next_due <= ctx.now
end

local function add_report(ctx, t, task, kind)
  tasks.save(ctx, task, task.state)
  tasks.unlist(ctx, task.ref)
  if task.state == tasks.UNREPORTED then
    tenants.adjust(t, 'unreported', 1)
    tenants.adjust(t, 'bytes', task.size)
    member_records.adjust(ctx, t, task.member, 'tasks', 1)
  end
  reports.add(ctx, t.q, kind, task.ref)
end

local function set_times(ctx, task, head, skew)
  local due = task.due + skew
  if not head.at then
    due = math.min(due, ctx.now)
  end
  charges.pin(task, charges.time_of(task), due)
  task.due, task.deadline = due, task.deadline > 0 and math.max(1, task.deadline + skew) or 0
end

-- `skew` is this store's clock less the other's.
function arrival.task(ctx, head, record, overflow, skew)
  local task = tasks.parse(false, record)
  local t = tenants.owner_of(ctx, task)
  local q = t.q
  task.id, task.overflow, task.stage = head.id, overflow, nil
  if head.report then
    return add_report(ctx, t, task, head.report)
  end
  set_times(ctx, task, head, skew)
  q.accepted, q.seq = q.accepted + 1, q.seq % 1e12 + 1
  task.seq = not head.at and held_keys.seq_on_return(ctx, task) or q.seq
  member_records.adjust(ctx, t, task.member, 'tasks', 1)
  if head.ledger then
    charges.add_ledger(ctx, t, task, head.ledger)
  end
  if dropping.take_revoke(ctx, task) then
    return dropping.drop(ctx, t, task, 'revoked')
  elseif head.at then
    waiting.schedule(ctx, t, task, head.at + skew)
  elseif route.is_needed(task) then
    route.enter(ctx, t, task)
  else
    tasks.save(ctx, task, tasks.QUEUED)
    lanes.push(ctx, t, task, 'RPUSH')
  end
  held_keys.restore(ctx, task, head, skew)
end

return arrival
