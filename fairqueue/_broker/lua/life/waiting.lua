-- Where a task waits: in its lane, or in the queue's schedule until it is due.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local dropping = require('life.dropping')
local lanes = require('life.lanes')

local call, adjust = redis.call, tenants.adjust

local waiting = {}

-- A member of the schedule. Tasks that are due together sort by arrival.
local function member_of(task)
  return string.format('%013d %s %s', task.seq, task.tenant, task.ref)
end

-- What matches the members of one tenant, or of all.
function waiting.schedule_pattern(tenant)
  return tenant and '????????????? ' .. tenant .. ' *' or '*'
end

function waiting.ref_in(member)
  return string.match(member, '%S+$')
end

-- Puts a task at the back.
function waiting.store(ctx, t, task)
  local q = t.q
  q.seq = q.seq % 1e12 + 1
  task.seq = q.seq
  if task.due <= ctx.now then
    tasks.save(ctx, task, tasks.QUEUED)
    lanes.push(t, task, 'RPUSH')
    return
  end
  tasks.save(ctx, task, tasks.SCHEDULED)
  call('ZADD', keys.of_queue(q.key, 'scheduled'), util.int(task.due), member_of(task))
  adjust(t, 'scheduled', 1)
  adjust(t, 'bytes', task.size)
  if q.next_due == 0 or task.due < q.next_due then
    q.next_due, q.wakes = task.due, true
  end
end

function waiting.is_waiting(task)
  return task.state == tasks.QUEUED or task.state == tasks.SCHEDULED
end

-- Takes a waiting task out of its place, and gives it and its tenant to `finish`, which must end it.
function waiting.take_out(ctx, task, finish)
  local t = tenants.owner_of(ctx, task)
  if task.state == tasks.QUEUED then
    lanes.remove(t, task)
  else
    call('ZREM', keys.of_queue(t.q.key, 'scheduled'), member_of(task))
    adjust(t, 'scheduled', -1)
    adjust(t, 'bytes', -task.size)
  end
  finish(t, task)
  if t.lanes[task.lane] then
    lanes.reread_head(ctx, t, task.lane)
  end
end

-- Moves tasks that have fallen due into their lanes, while more than `reserve` is left of the budget.
function waiting.move_due(ctx, q, reserve)
  local key = keys.of_queue(q.key, 'scheduled')
  while q.next_due > 0 and q.next_due <= ctx.now and ctx.budget > reserve do
    local member, due = util.first(key)
    q.next_due = due or 0
    if member and due <= ctx.now then
      local tenant, ref = string.match(member, '^%d+ (%S+) (%S+)$')
      local t, task = tenants.load(ctx, q, tenant), tasks.load(ctx, ref)
      call('ZREM', key, member)
      adjust(t, 'scheduled', -1)
      if task and task.state == tasks.SCHEDULED then
        adjust(t, 'bytes', -task.size)
        if dropping.take_revoke(ctx, task) then
          dropping.drop(ctx, t, task, 'revoked')
        else
          tasks.save(ctx, task, tasks.QUEUED)
          lanes.push(t, task, 'RPUSH')
        end
      else
        queues.count(q, 'evicted')
      end
      ctx.budget = ctx.budget - 1
    end
  end
end

return waiting
