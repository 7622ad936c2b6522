-- Takes over the tasks of layout 1 whose leases have lapsed. A live worker's lease is left alone.
--   leases       'started billed reserved holders may_repeat ' and the task's text, and under the lease's
--                name and a space, its payload
--   lease-times  when each lapses
-- Returns how many it took.
local util = require('call.util')
local task_text = require('records.task_text')
local tasks = require('records.task')
local commit = require('life.commit')
local dropping = require('life.dropping')
local ending = require('life.ending')
local liveness = require('upkeep.liveness')
local layout1 = require('upgrade.layout1')

local call = redis.call

local function take_over(ctx, name, stored, payload)
  local reserved, may_repeat, at = string.match(stored, '^%d+ %d+ (%d+) %d+ (%d) ()')
  local task = task_text.read(stored .. payload, at, true)
  local tenant = layout1.load_tenant(ctx, layout1.load_queue(ctx, task.queue), task.tenant)
  layout1.adjust(tenant, 'running', -1)
  tenant.state.reserved = math.max(0, tenant.state.reserved - reserved)
  local t = layout1.hand_over(ctx, task)
  tasks.save(ctx, task, tasks.RUNNING)
  if may_repeat == '1' and layout1.take_revoke(ctx, task) then
    dropping.drop(ctx, t, task, 'revoked')
  else
    ending.take_back(ctx, t, task, may_repeat == '1' and 'lost' or 'lapsed', '', name)
  end
end

return function(ctx)
  local leases, times, taken = layout1.key(ctx, 'leases'), layout1.key(ctx, 'lease-times'), 0
  local lapsed = util.members_up_to(times, ctx.now, 20)
  for _, name in ipairs(lapsed[1] and liveness.observe(ctx).may_reap and lapsed or {}) do
    if ctx.budget > 0 then
      local stored = call('HMGET', leases, name, name .. ' ')
      call('HDEL', leases, name, name .. ' ')
      call('ZREM', times, name)
      if stored[1] then
        take_over(ctx, name, stored[1], stored[2] or '')
      end
      taken = taken + 1
    end
  end
  layout1.save(ctx)
  commit.save_all(ctx)
  return taken
end
