-- Extends all of a worker's leases, and bills the tenants of those that it names for the time run so far.
-- Arguments: the worker, and any number of: a lease's number, microseconds run.
-- Returns the numbers of those that the worker no longer holds.
local workers = require('records.worker')
local commit = require('life.commit')
local ending = require('life.ending')

return function(ctx, args)
  local numbers, gone = {}, {}
  for at = 2, #args, 2 do
    numbers[#numbers + 1] = args[at]
  end
  local worker = workers.load(ctx, args[1], numbers)
  for at = 2, #args, 2 do
    local lease = worker.leases[args[at]]
    if lease then
      ending.renew(ctx, worker, lease, tonumber(args[at + 1]))
    else
      gone[#gone + 1] = args[at]
    end
  end
  workers.save(ctx, worker, true)
  commit.save_all(ctx)
  return gone
end
