-- Takes tasks out of this shard, and into its journal.
--
-- A task's entry has its record and its overflow, and in its head
--   id, ledger       the ledger is as `limits/charges.lua` gives it
--   at               when it falls due, if it is scheduled
--   owns, first_at   see `move/held_keys.lua`
--   report           the kind of its report, if it has ended
local keys = require('call.keys')
local util = require('call.util')
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local charges = require('limits.charges')
local reports = require('life.reports')
local waiting = require('life.waiting')
local fan_outs = require('move.fan_outs')
local figures = require('move.figures')
local held_keys = require('move.held_keys')
local journal = require('move.journal')

local call = redis.call

local departure = {}

function departure.may_leave(ctx, task)
  if task.item then
    fan_outs.note_met(ctx)
    held_keys.note_wanted(ctx, task)
    return false
  end
  return held_keys.may_leave(ctx, task)
end

local function write(ctx, task, head)
  head.home, head.id = task.tenant, tasks.id_of(task)
  journal.add(ctx, head, tasks.pack(task), tasks.read_overflow(ctx, task))
end

-- For a task that is in no lane or schedule.
function departure.send(ctx, t, task, at)
  if not ctx.has_sent[t.id] then
    local quota = tenants.settings(ctx, t).quota
    ctx.has_sent[t.id] = true
    if quota then
      figures.send_quota(ctx, quota[2], t.id) -- A refund there needs the charge to have arrived.
    end
  end
  local head = { kind = 'task', at = at, ledger = charges.take_ledger(ctx, t, task) }
  held_keys.hold(ctx, task, head)
  write(ctx, task, head)
  tasks.delete(ctx, task.ref, task.overflow_size)
  queues.count(t.q, 'ejected')
  member_records.adjust(ctx, t, task.member, 'tasks', -1)
end

-- Returns true if the task could leave.
function departure.send_scheduled(ctx, task)
  local at = task.state == tasks.SCHEDULED and waiting.scheduled_for(queues.load(ctx, task.queue), task)
  -- One that is due has yet to take its place in the order.
  if at and at > ctx.now and departure.may_leave(ctx, task) then
    waiting.take_out(ctx, task, function(t)
      departure.send(ctx, t, task, at)
    end)
    return true
  end
end

local function take_back_lapsed(ctx, key)
  local leases = keys.of_queue(key, 'report-leases')
  local lapsed = util.members_up_to(leases, ctx.now, 1)[1]
  if lapsed then
    call('ZREM', leases, lapsed)
    repeat
    until not call('LMOVE', keys.lent_reports(key, lapsed), keys.of_queue(key, 'reports'), 'RIGHT', 'LEFT')
  end
end

-- Tasks that have ended, and that no worker is reporting. Returns 1 if there may be more.
function departure.reports(ctx, queue)
  local key = keys.queue(ctx, queue)
  local list = keys.of_queue(key, 'reports')
  take_back_lapsed(ctx, key)
  for _ = 1, call('LLEN', list) do
    if ctx.budget <= 0 then
      return ctx.number and 1 or 0
    end
    local report = call('LPOP', list)
    local kind, _, task = reports.open(ctx, report)
    if kind == 'then' then
      call('RPUSH', list, report)
      fan_outs.note_met(ctx)
      ctx.budget = ctx.budget - 1
    elseif task then
      write(ctx, task, { kind = 'task', report = kind })
      reports.forget(ctx, report)
    end
  end
  if call('EXISTS', list, keys.of_queue(key, 'report-leases')) == 0 then
    call('SREM', ctx.keys.reporting, queue)
  end
  return 0
end

return departure
