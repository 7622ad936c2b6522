-- Moves messages from the serving end of a stock Celery list into their lanes. They were accepted
-- when they were published, so nothing refuses them, and they spend no rate or quota.
-- Arguments: the list's key, the caller's clock, then any number of: message, request, overflow.
-- Returns how many it moved. It stops where another worker got to the list first.
local tasks = require('records.task')
local tenants = require('records.tenant')
local charges = require('limits.charges')
local arriving = require('life.arriving')
local commit = require('life.commit')

return function(ctx, args)
  local list, skew, moved = args[1], ctx.now - args[2], 0
  for at = 3, #args, 3 do
    if redis.call('LINDEX', list, '-1') ~= args[at] then
      break
    end
    local task = tasks.from_request(ctx, args[at + 1], args[at + 2], skew)
    local t = tenants.owner_of(ctx, task)
    redis.call('RPOP', list)
    charges.pin(task, ctx.now, task.due)
    arriving.accept(ctx, t, task, false)
    moved = moved + 1
  end
  commit.save_all(ctx)
  return moved
end
