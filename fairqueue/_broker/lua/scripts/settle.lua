-- Replaces a running task's estimates with the true amounts. Each is replaced once, so a repeat does nothing.
-- Arguments: the worker; the lease's number; the cost or ''; JSON of the tokens by resource.
-- Returns 1, or 0 if the lease is gone. If its copies are on other shards, it returns JSON of its `hold`.
local member_records = require('records.member')
local tasks = require('records.task')
local tenants = require('records.tenant')
local usage = require('records.usage')
local workers = require('records.worker')
local allowance = require('limits.allowance')
local charges = require('limits.charges')
local clock = require('fairness.clock')
local member_choice = require('fairness.member_choice')
local uses = require('flow.uses')
local commit = require('life.commit')

local function settle_cost(ctx, task, cost)
  local t, paid = tenants.owner_of(ctx, task), task.flow and task.flow.paid or task.cost
  local settings, at = tenants.settings(ctx, t), charges.time_of(task)
  allowance.spend(allowance.open(ctx, t.id, settings, true), cost - paid)
  if not charges.has(task, 'is_free') then
    charges.change_quota(ctx, t.id, settings, cost - paid, at)
    usage.add(ctx, t.id, 'extra_cost', cost - paid, at)
    charges.note(ctx, t, task, cost - paid, at, true)
  end
  if t.q.rules.by_cost then
    local more_us = (math.max(cost, 0.001) - math.max(task.cost, 0.001)) * 1000000
    clock.bill(t, more_us)
    if member_records.has_team(t) then
      member_choice.bill(ctx, t, task.member, more_us)
    end
  end
  if task.flow then
    task.flow.paid = nil
  end
  task.cost = cost
  tasks.repack_tail(task)
  tasks.save(ctx, task, tasks.RUNNING)
end

return function(ctx, args)
  local worker, cost = workers.load(ctx, args[1], { args[2] }), tonumber(args[3])
  local lease = worker.leases[args[2]]
  if not lease then
    return 0
  end
  lease.flow = lease.flow or {}
  local task = cost and not lease.flow.is_cost_settled and tasks.load(ctx, lease.ref)
  if task then
    lease.flow.is_cost_settled = true
    settle_cost(ctx, task, cost)
  end
  uses.settle(ctx, lease, cjson.decode(args[4]))
  workers.put_lease(worker, lease)
  workers.save(ctx, worker, false)
  commit.save_all(ctx)
  return lease.flow.hold and cjson.encode(lease.flow.hold) or 1
end
