-- The whole way of a publish: admission, merging, charges and storing.
local queues = require('records.queue')
local senders = require('records.sender')
local tasks = require('records.task')
local admission = require('limits.admission')
local charges = require('limits.charges')
local refusals = require('limits.refusals')
local arriving = require('life.arriving')
local commit = require('life.commit')
local merging = require('life.merging')

local call = redis.call

local publishing = {}

local function demands_of(new_tasks)
  local demands = {}
  for _, task in ipairs(new_tasks) do
    local demand
    for _, earlier in ipairs(demands) do
      local is_same = earlier.queue == task.queue and earlier.tenant == task.tenant
      demand = is_same and earlier.member == task.member and earlier or demand
    end
    if not demand then
      demand = {
        queue = task.queue, tenant = task.tenant, member = task.member, tasks = 0, bytes = 0, cost = 0,
        importance = task.importance, is_free = charges.has(task, 'is_free'),
        tasks_before = 0, bytes_before = 0, own_before = 0, t = false,
      }
      demands[#demands + 1] = demand
    end
    demand.tasks, demand.bytes = demand.tasks + 1, demand.bytes + task.size
    demand.cost = demand.cost + task.cost
    demand.importance, task.demand = math.min(demand.importance, task.importance), demand
  end
  return demands
end

local function add_earlier_demands(demands)
  local last_of, asked_by = {}, {}
  for _, demand in ipairs(demands) do
    local last = last_of[demand.queue]
    if last then
      demand.tasks_before = last.tasks_before + last.tasks
      demand.bytes_before = last.bytes_before + last.bytes
    end
    demand.own_before = asked_by[demand.t] or 0
    last_of[demand.queue], asked_by[demand.t] = demand, demand.own_before + demand.tasks
  end
  return demands
end

local function refuse(ctx, refused, counts)
  if counts and not refused.lacks then
    queues.count_refusals(ctx, refused.t.q.name, refused.t.id, refused.reason, 1)
  end
  commit.save_all(ctx)
  return refusals.reply(ctx, refused)
end

local function merge(ctx, target, task, args)
  local refused, owed = merging.admit(ctx, target, task)
  if refused then
    return refuse(ctx, refused, args[4] == '1')
  end
  senders.note(ctx, args[1], tonumber(args[2]), tasks.id_of(target))
  admission.pay(owed)
  merging.merge(ctx, target, task, owed[1] and owed[1].demand.paid)
  commit.save_all(ctx)
  return tasks.id_of(target)
end

-- `args` are those of `scripts/enqueue.lua`, and so is the result. `callback` is the key of the fan-out's
-- `then` that this publish sends, and `skew` is Redis's clock less the producer's.
function publishing.publish(ctx, args, callback, skew)
  local sender, number, mode = args[1], tonumber(args[2]), args[3]
  local new_tasks = {}
  for at = 7, #args, 2 do
    local task = tasks.from_request(ctx, args[at], args[at + 1], skew)
    local excess = task.flow and mode ~= 'started' and admission.find_excess_of_tokens(ctx, task)
    if excess then
      return refuse(ctx, excess, args[4] == '1')
    end
    charges.pin(task, ctx.now, task.due)
    new_tasks[#new_tasks + 1] = task
  end
  local target = #new_tasks == 1 and merging.find_target(ctx, new_tasks[1])
  if target then
    return merge(ctx, target, new_tasks[1], args)
  end
  local demands = demands_of(new_tasks)
  local owed = admission.charges_for(ctx, demands)

  local refused = mode ~= 'started' and admission.find_refusal(ctx, demands, owed, mode == 'whole')
  if refused then
    refused = admission.find_lasting_refusal(ctx, add_earlier_demands(demands), owed, mode == 'whole')
      or refused
    return refuse(ctx, refused, args[4] == '1')
  end

  -- On a full Redis this first write fails, and nothing has happened.
  senders.note(ctx, sender, number)
  if callback then
    call('DEL', callback)
  end
  admission.pay(owed)
  local is_paid = not (owed[1] and owed[1].would_refuse)
  for _, task in ipairs(new_tasks) do
    local t = task.demand.t
    t.q.produced_at, t.q.producer_policy = ctx.now, ctx.rules.policy
    task.is_deferred = task.demand.is_deferred
    arriving.accept(ctx, t, task, is_paid)
  end
  commit.save_all(ctx)
end

return publishing
