-- Ends the leases of workers that have stopped renewing them.
local util = require('call.util')
local workers = require('records.worker')
local ending = require('life.ending')

local call = redis.call

local reaping = {}

local function reap_worker(ctx, id)
  local numbers = workers.lease_numbers(ctx, id, 24)
  local worker = workers.load(ctx, id, numbers)
  table.sort(numbers, function(a, b)
    return tonumber(a) < tonumber(b)
  end)
  for _, number in ipairs(numbers) do
    if ctx.budget > 0 and worker.leases[number] then
      ending.end_lease(ctx, worker, worker.leases[number], 'lapsed', 0, '')
      ctx.budget = ctx.budget - 2
    end
  end
  if numbers[1] then
    workers.save(ctx, worker, false)
  else
    call('DEL', worker.key)
    call('ZREM', ctx.keys.lease_times, id)
  end
  ctx.budget = ctx.budget - 2
end

-- Returns when the next worker's leases lapse, or 0.
function reaping.reap_workers(ctx)
  while ctx.budget > 0 do
    local id, lapses = util.first(ctx.keys.lease_times)
    if not id or lapses > ctx.now then
      return lapses or 0
    end
    reap_worker(ctx, id)
  end
  return ctx.now
end

return reaping
