-- Replaces a running task's estimates with the true amounts. Each is replaced once, so a repeat does nothing.
-- Arguments: the worker; the lease's number; the cost or ''; JSON of the tokens by resource.
-- Returns 1, or 0 if the lease is gone.
local tasks = require('records.task')
local tenants = require('records.tenant')
local workers = require('records.worker')
local allowance = require('limits.allowance')
local clock = require('fairness.clock')
local uses = require('flow.uses')
local commit = require('life.commit')

local function settle_cost(ctx, task, cost)
  -- A deferred task has paid at its start, and nothing for the calls that were merged into it.
  local t = tenants.owner_of(ctx, task)
  local paid = not task.is_deferred and task.flow and task.flow.paid or task.cost
  allowance.spend(allowance.open(ctx, t.id, tenants.settings(ctx, t)), cost - paid)
  if t.q.rules.by_cost then
    clock.bill(t, (math.max(cost, 0.001) - math.max(task.cost, 0.001)) * 1000000)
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
  return 1
end
