-- Lists the tasks that some workers run. `reading/search.lua` has the first arguments and the result.
-- The workers' ids follow, in order. A place is 'worker lease', and names the first of them if any.
local keys = require('call.keys')
local tasks = require('records.task')
local workers = require('records.worker')
local search = require('reading.search')

local FIRST_WORKER = 7

local function numbers_after(ctx, id, last)
  local numbers = {}
  for _, field in ipairs(redis.call('HKEYS', keys.leases(ctx, id))) do
    numbers[#numbers + 1] = (tonumber(field) or -1) > last and tonumber(field) or nil
  end
  table.sort(numbers)
  ctx.budget = ctx.budget - 1 - #numbers / 100
  return numbers
end

return function(ctx, args)
  local s = search.begin(ctx, args)
  local begun, last = string.match(s.place, '^(%S+) (%-?%d+)$')
  for at = FIRST_WORKER, #args do
    local id = args[at]
    local numbers = numbers_after(ctx, id, id == begun and tonumber(last) or -1)
    for _, number in ipairs(numbers) do
      local field = string.format('%d', number)
      local lease, place = workers.load(ctx, id, { field }).leases[field], id .. ' ' .. field
      local task = search.wants(s, lease) and tasks.load(ctx, lease.ref)
      if task then
        search.add(ctx, s, 'running', task, place)
      end
      ctx.budget = ctx.budget - 1
      if search.is_done(ctx, s) then
        return search.finish(s, place)
      end
    end
  end
  return search.finish(s)
end
