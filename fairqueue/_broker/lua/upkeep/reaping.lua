-- Ends the leases of workers and `fq.slot` callers that have stopped renewing them.
local keys = require('call.keys')
local util = require('call.util')
local workers = require('records.worker')
local releases = require('resources.releases')
local resources = require('resources.resource')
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

-- A caller has no lease but its place among the holders. `alive` is from `upkeep/liveness.lua`.
function reaping.reap_holders(ctx, name, alive)
  local holders = keys.resource(ctx, name, 'holders')
  if alive.was_set_back then
    util.pull_back(holders, ctx.now + ctx.rules.lease)
  end
  -- Callers may come so seldom that each meets a silence. A holder that had lapsed before it is dead.
  local latest = alive.may_reap and ctx.now or alive.silent_since
  for _, holder in ipairs(latest and util.members_up_to(holders, latest, 20) or {}) do
    if workers.is_leased(ctx, holder, latest) then
      -- A task keeps its resource for as long as its lease, which any call of its worker extends.
      call('ZADD', holders, util.int(ctx.now + ctx.rules.lease), holder)
    else
      releases.release(ctx, resources.load(ctx, name), holder, { outcome = 'lapsed' })
    end
  end
end

return reaping
