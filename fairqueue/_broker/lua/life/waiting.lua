-- Where a task waits: in its lane, or in the queue's schedule until it is due.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local charges = require('limits.charges')
local locks = require('flow.locks')
local route = require('flow.route')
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

local function count_scheduled(t, task, by)
  adjust(t, 'scheduled', by)
  adjust(t, 'bytes', by * task.size)
  local cause = task.flow and (task.flow.pushbacks and 'pushback' or task.flow.debounce and 'debounce')
  if cause then
    local count = (t.extra[cause] or 0) + by
    t.extra[cause] = count > 0 and count or nil
    queues.count(t.q, 'waiting:' .. cause, by)
  end
end

local function number_arrival(q, task)
  q.seq = q.seq % 1e12 + 1
  task.seq = q.seq
end

local function queue_at_back(ctx, t, task)
  if route.is_needed(task) then
    route.enter(ctx, t, task)
  else
    tasks.save(ctx, task, tasks.QUEUED)
    lanes.push(ctx, t, task, 'RPUSH')
  end
end

-- Keeps a task out of its lane until this time.
function waiting.schedule(ctx, t, task, at)
  local q = t.q
  tasks.save(ctx, task, tasks.SCHEDULED)
  call('ZADD', keys.of_queue(q.key, 'scheduled'), util.int(at), member_of(task))
  count_scheduled(t, task, 1)
  if q.next_due == 0 or at < q.next_due then
    q.next_due, q.wakes = at, true
  end
end

-- Puts a task at the back.
function waiting.store(ctx, t, task)
  local flow, q, is_due = task.flow, t.q, task.due <= ctx.now
  if is_due and flow and (flow.order or '') ~= '' and t.scheduled > 0 then
    -- What fell due before it came is ahead of it in the order. If some is left, it goes the same way.
    waiting.move_due(ctx, q, ctx.budget / 2)
    is_due = t.scheduled == 0 or q.next_due == 0 or q.next_due > ctx.now
  end
  number_arrival(q, task)
  local is_new = not task.ref
  if is_due then
    queue_at_back(ctx, t, task)
  else
    waiting.schedule(ctx, t, task, task.due)
  end
  if is_new and flow and (flow.is_retry or flow.merges) then
    locks.note_arrival(ctx, task)
  end
end

function waiting.scheduled_for(q, task)
  return tonumber(call('ZSCORE', keys.of_queue(q.key, 'scheduled'), member_of(task)) or '')
end

function waiting.is_waiting(task)
  return task.state == tasks.QUEUED or task.state == tasks.SCHEDULED
end

-- Takes a waiting task out of its place, and gives it and its tenant to `finish`, which must end it or
-- store it again.
function waiting.take_out(ctx, task, finish)
  local t, lane = tenants.owner_of(ctx, task), task.lane
  if task.state == tasks.SCHEDULED then
    call('ZREM', keys.of_queue(t.q.key, 'scheduled'), member_of(task))
    count_scheduled(t, task, -1)
    finish(t, task)
  elseif task.stage then
    route.remove(ctx, t, task, function()
      finish(t, task)
    end)
  else
    local holder = lanes.remove(ctx, t, task)
    finish(t, task)
    if holder.lanes[lane] then
      lanes.reread_head(ctx, holder, lane)
    end
  end
end

-- Makes a waiting task due, and first among its tenant's. It keeps its place behind a key.
function waiting.bump(ctx, task)
  if task.state == tasks.QUEUED and not task.stage and string.sub(task.lane, 1, 1) == tasks.BUMPED
    and lanes.would_leave_gap(ctx, tenants.owner_of(ctx, task), task) then
    return -- Gaps count toward the queue's bound, and nothing limits how often a task is bumped.
  end
  local at = task.state == tasks.SCHEDULED and waiting.scheduled_for(queues.load(ctx, task.queue), task)
  waiting.take_out(ctx, task, function(t)
    task.lane = tasks.BUMPED .. string.sub(task.lane, 2)
    if task.due > ctx.now then
      charges.pin(task, charges.time_of(task), ctx.now)
      task.due = ctx.now
    end
    if not route.is_needed(task) then
      number_arrival(t.q, task) -- So that a gap which it has left names it no longer.
      tasks.save(ctx, task, tasks.QUEUED)
      lanes.push(ctx, t, task, 'LPUSH')
    elseif task.state == tasks.QUEUED then
      route.enter(ctx, t, task)
    elseif at and at <= ctx.now then
      waiting.schedule(ctx, t, task, at) -- Tasks that have fallen due join their keys in that order.
      waiting.move_due(ctx, t.q, ctx.budget / 2)
    else
      waiting.store(ctx, t, task)
    end
  end)
end

local function let_in(ctx, t, task)
  count_scheduled(t, task, -1)
  if dropping.take_revoke(ctx, task) then
    return dropping.drop(ctx, t, task, 'revoked')
  elseif route.is_needed(task) and not (task.flow and task.flow.pushbacks) then
    number_arrival(t.q, task) -- A strand is in the order of `seq`, and only a pushback keeps its place.
  end
  queue_at_back(ctx, t, task)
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
      if task and task.state == tasks.SCHEDULED then
        let_in(ctx, t, task)
      else
        adjust(t, 'scheduled', -1)
        queues.count(q, 'evicted')
      end
      ctx.budget = ctx.budget - 1
    end
  end
end

return waiting
