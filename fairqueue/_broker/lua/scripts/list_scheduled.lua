-- Lists one queue's schedule, the soonest first. A task that is due, and that no worker has moved yet, is
-- queued or held. `reading/search.lua` has the arguments and the result.
local keys = require('call.keys')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local lines = require('reading.lines')
local search = require('reading.search')

-- The schedule has no index by tenant, but passing over another tenant's task costs little.
local PAGE_OF_ALL, PAGE_FOR_TENANT = 100, 1000

return function(ctx, args)
  local s = search.begin(ctx, args)
  local q = queues.load(ctx, s.queue)
  if (s.tenant and tenants.peek(ctx, q, s.tenant) or q).scheduled == 0 then
    return search.finish(s)
  end
  local key, from, size = keys.of_queue(q.key, 'scheduled'), 0, s.tenant and PAGE_FOR_TENANT or PAGE_OF_ALL
  if s.place ~= '' then
    local before, is_there = search.count_before(key, s.place)
    from = is_there and before + 1 or before
  end
  local page = redis.call('ZRANGE', key, from, from + size - 1, 'WITHSCORES')
  for i = 1, #page, 2 do
    local at, tenant, ref = tonumber(page[i + 1]), string.match(page[i], '^%d+ (%S+) (%S+)$')
    if at > ctx.now and (s.state or 'scheduled') ~= 'scheduled' then
      return search.finish(s)
    end
    local task = (s.tenant or tenant) == tenant and tasks.load(ctx, ref)
    if task then
      local state = at > ctx.now and 'scheduled' or lines.state_in(ctx, tenants.peek(ctx, q, tenant))
      search.add(ctx, s, state, task, page[i + 1] .. ' ' .. page[i], at)
    end
    if i == 2 * size - 1 or task and search.is_done(ctx, s) then
      return search.finish(s, page[i + 1] .. ' ' .. page[i])
    end
  end
  return search.finish(s)
end
