-- A group is a publish that is too large for one call, or a fan-out. It is admitted whole, in steps:
--   reserving  Each step checks and charges some tenants, whose tasks then count as `staged`. The tasks
--              are uploaded only when all have room.
--   sealed     On a Cluster, it waits for another shard's decision (`life/deciding.lua`).
--   committed  One write says that it is accepted. Its tasks then count as `scheduled`, and are
--              let into their lanes: all at once, or a fan-out `width` at a time.
--   aborted    It was refused, or its producer fell silent. What it reserved and paid is given back.
-- Any call that touches a group moves it on, and so do the sweeps, so none depends on its producer.
--
-- Its state is JSON:
--   phase, steps, expires   `steps` is how many reserving steps are done
--   queue                   that of its first task
--   total, left, skew       its tasks; those not let in; Redis's clock less the producer's
--   charged_at              when it began to reserve
--   has_demands             the list of what it reserved is not empty
--   has_deferred            some of its tenants pay as their tasks start
--   run, cancelled, seal
-- The list `tasks` has two elements for each: its request and its overflow. For a fan-out, the hash
-- `owners` counts those that are not let in, under 'queue' and under 'queue tenant'.
-- The hash `charges` has 'deferred' for each of those tenants, and 'quota' for each whose quota has paid.
local keys = require('call.keys')
local util = require('call.util')
local mail = require('records.mail')
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local allowance = require('limits.allowance')
local charges = require('limits.charges')
local arriving = require('life.arriving')
local dropping = require('life.dropping')
local reports = require('life.reports')
local runs = require('life.runs')

local call, adjust = redis.call, tenants.adjust

local RESERVED_MS, RECHECK_MS = 60000, 600000

local groups = {}

-- False if there is no such group.
function groups.load(ctx, id)
  ctx.groups = ctx.groups or {}
  if ctx.groups[id] == nil then
    local stored = call('GET', keys.group(ctx, id))
    ctx.groups[id] = stored and { id = id, state = cjson.decode(stored) }
  end
  return ctx.groups[id]
end

function groups.create(ctx, id, state)
  ctx.groups = ctx.groups or {}
  ctx.groups[id] = { id = id, state = state }
  return ctx.groups[id]
end

function groups.is_undecided(state)
  return state.phase == 'reserving' or state.phase == 'sealed'
end

-- Whether its producer may go on with it. That gives the producer another minute.
function groups.keep_open(ctx, group)
  local is_open = group and group.state.phase == 'reserving'
  if is_open then
    group.state.expires = ctx.now + RESERVED_MS
  end
  return is_open
end

function groups.pack_demand(ctx, demand)
  return cjson.encode({
    queue = demand.queue, tenant = demand.tenant, tasks = demand.tasks, bytes = demand.bytes,
    member = demand.member, cost = not demand.is_deferred and demand.cost or nil,
    paid = demand.paid, paid_at = demand.paid and ctx.now,
  })
end

-- Notes how a reserving step has charged its tenants, whose plans may change before their tasks are let in.
function groups.note_charges(ctx, group, owed)
  local writes = {}
  for _, charge in ipairs(owed) do
    if charge.is_deferred or charge.demand.paid and tenants.settings(ctx, charge.t).quota then
      writes[#writes + 1], writes[#writes + 2] = charge.t.id, charge.is_deferred and 'deferred' or 'quota'
      group.state.has_deferred = group.state.has_deferred or charge.is_deferred or nil
    end
  end
  if writes[1] then
    call('HSET', keys.group(ctx, group.id, 'charges'), unpack(writes))
  end
end

-- What `note_charges` has for the task's tenant, where that matters to the task.
local function charge_of(ctx, group, t, task)
  if not group.state.charged_at then -- It comes from layout 1.
    return allowance.is_deferred(ctx, tenants.settings(ctx, t)) and 'deferred'
  end
  return (group.state.has_deferred or charges.has(task, 'refund_on'))
    and call('HGET', keys.group(ctx, group.id, 'charges'), t.id)
end

function groups.delete(ctx, id)
  call('UNLINK', keys.group(ctx, id), keys.group(ctx, id, 'demands'), keys.group(ctx, id, 'tasks'),
    keys.group(ctx, id, 'owners'), keys.group(ctx, id, 'charges'))
  call('ZREM', ctx.keys.groups, id)
end

-- After the clock has been set back, so that no group waits for the time that was.
function groups.hasten(ctx)
  util.pull_back(ctx.keys.groups, ctx.now + RESERVED_MS)
end

local function count_owner(ctx, group, named, by)
  if group.state.run then
    call('HINCRBY', keys.group(ctx, group.id, 'owners'), named.queue, by)
    call('HINCRBY', keys.group(ctx, group.id, 'owners'), named.queue .. ' ' .. named.tenant, by)
  end
end

-- Whether a fan-out holds back items for this queue, and for this tenant if one is given.
function groups.holds_items_of(ctx, id, queue, tenant)
  local count = call('HGET', keys.group(ctx, id, 'owners'), tenant and queue .. ' ' .. tenant or queue)
  return count and tonumber(count) > 0
end

local function settle_next_demand(ctx, group)
  local stored = call('LPOP', keys.group(ctx, group.id, 'demands'))
  if not stored then
    group.state.has_demands = nil
    return
  end
  local demand = cjson.decode(stored)
  local t = tenants.owner_of(ctx, demand)
  adjust(t, 'staged', -demand.tasks)
  if group.state.phase == 'committed' then
    adjust(t, 'scheduled', demand.tasks)
    t.q.accepted = t.q.accepted + demand.tasks
    count_owner(ctx, group, demand, demand.tasks)
    usage.add_tasks(ctx, t.id, demand.tasks, math.max(0, demand.cost or 0), group.state.charged_at)
  else
    member_records.adjust(ctx, t, demand.member, 'tasks', -demand.tasks)
    adjust(t, 'bytes', -demand.bytes)
    if demand.paid then
      local settings = tenants.settings(ctx, t)
      allowance.spend(allowance.open(ctx, t.id, settings, true), -demand.paid)
      charges.change_quota(ctx, t.id, settings, -demand.paid, demand.paid_at or ctx.now)
    end
  end
  ctx.budget = ctx.budget - 2
end

local function stop_reason(ctx, state, run)
  if state.cancelled or state.run and not run then
    return 'revoked'
  end
  return run and runs.stop_reason(ctx, run.state)
end

local function may_let_in(ctx, state, run)
  if state.phase ~= 'committed' or state.left == 0 then
    return false
  elseif not run or stop_reason(ctx, state, run) then
    return true
  end
  return runs.has_room(run.state, state.left)
end

local function let_in_next(ctx, group, run)
  local state, key = group.state, keys.group(ctx, group.id, 'tasks')
  local request, overflow = call('LPOP', key), call('LPOP', key)
  if not overflow then
    state.left = 0 -- Redis has evicted the list.
    if run then
      run.state.cancelled = true
    end
    return
  end
  state.left = state.left - 1
  if run and run.state.part then
    run.state.part.let_in = state.total - state.left
  end
  local task = tasks.from_request(ctx, request, overflow, state.skew)
  local t, reason = tenants.owner_of(ctx, task), stop_reason(ctx, state, run)
  adjust(t, 'scheduled', -1)
  adjust(t, 'bytes', -task.size)
  count_owner(ctx, group, task, -1)
  ctx.budget = ctx.budget - 1 - #overflow / 4096
  local charged_at, charge = state.charged_at or ctx.now, charge_of(ctx, group, t, task)
  task.is_deferred = charge == 'deferred'
  charges.pin(task, charged_at, task.due)
  charges.note(ctx, t, task, charges.on_arrival(task), charged_at, charge == 'quota', true)
  if not reason then
    arriving.arrive(ctx, t, task)
  elseif task.item then
    -- It was never let in, so its run counts it as never started without being told.
    queues.count(t.q, reason)
    reports.add_task(ctx, t, task, reason)
  else
    dropping.drop(ctx, t, task, reason)
  end
end

-- When the group next needs a step that nothing else would cause, or nil if it is over.
local function next_step(ctx, state, run)
  if groups.is_undecided(state) then
    return state.expires
  elseif state.has_demands or may_let_in(ctx, state, run) then
    return ctx.now
  end
  local deadline = run and not run.state.done and run.state.deadline
  if state.phase == 'committed' and state.left > 0 then
    -- Only the end of an item can move it on, unless Redis has evicted its run.
    return deadline and deadline + 1 or ctx.now + RECHECK_MS
  end
  return deadline and ctx.now <= deadline and deadline + 1 or nil
end

-- Moves the group on, and writes it. Returns true if the budget ran out first.
function groups.step(ctx, group)
  local state = group.state
  local run = state.run and runs.load(ctx, state.run)
  if groups.is_undecided(state) and (ctx.now >= state.expires or state.expires > ctx.now + RESERVED_MS) then
    if state.seal then
      mail.post(ctx, 'group-ask ' .. group.id .. ' ' .. state.seal.lead)
      state.expires = ctx.now + RESERVED_MS
    else
      state.phase = 'aborted'
    end
  end
  ctx.budget = math.max(ctx.budget, 1)
  while ctx.budget > 0 and not groups.is_undecided(state) and state.has_demands do
    settle_next_demand(ctx, group)
  end
  while ctx.budget > 0 and not state.has_demands and may_let_in(ctx, state, run) do
    let_in_next(ctx, group, run)
  end
  if run then
    runs.finish_if_over(ctx, run)
  end
  local at = next_step(ctx, state, run)
  if at then
    call('SET', keys.group(ctx, group.id), cjson.encode(state))
    call('ZADD', ctx.keys.groups, util.int(at), group.id)
  else
    groups.delete(ctx, group.id)
  end
  return at == ctx.now
end

-- Moves on every group and run that the call has touched. Returns true if any has more to do now.
function groups.step_all(ctx)
  for _, run in pairs(ctx.runs or {}) do
    if run and run.state.group then
      groups.load(ctx, run.state.group)
    end
  end
  local is_unfinished = false
  for _, group in pairs(ctx.groups or {}) do
    is_unfinished = group and groups.step(ctx, group) or is_unfinished
  end
  for _, run in pairs(ctx.runs or {}) do
    if run then
      runs.save(ctx, run)
    end
  end
  ctx.groups, ctx.runs = false, false
  return is_unfinished
end

return groups
