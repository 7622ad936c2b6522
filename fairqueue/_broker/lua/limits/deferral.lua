-- How long a deferred task waits for its tenant's rate and quota.
-- Those span queues, so the queues that wait for them stand in a line. Otherwise cheap tasks in one
-- would take every token before a costly task in another had saved enough.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tenants = require('records.tenant')
local allowance = require('limits.allowance')

local call, min, max = redis.call, math.min, math.max

-- A queue keeps its place this long after it could have started, in case its workers are busy.
local PLACE_KEPT_MS = 1000

local deferral = {}

function deferral.wait(ctx, t, meters, cost)
  local now, key = ctx.now, keys.deferred(ctx, t.id)
  local wait = math.ceil(allowance.wait(meters, cost) - 1e-6)
  local stored, line, mine = call('GET', key), {}, nil
  for _, place in ipairs(stored and cjson.decode(stored) or {}) do
    local is_current = now <= place.at + PLACE_KEPT_MS and not util.is_from_the_future(ctx, place.written_at)
    if place.queue == t.q.name then
      mine = #line + 1
      line[mine] = place
    elseif is_current then
      line[#line + 1] = place
    end
  end
  if line[1] and mine ~= 1 then
    -- Another queue is first. Look again when that can start, or if it is late, after as long again.
    wait = max(wait, min(PLACE_KEPT_MS, line[1].at - now + 1), min(50, now - line[1].at + 1))
  end
  if wait > 0 then
    line[mine or #line + 1] = { queue = t.q.name, at = now + wait, written_at = now }
  elseif mine then
    table.remove(line, mine)
  end
  if line[1] then
    local lasts = max(wait, line[#line].at - now) + PLACE_KEPT_MS
    call('SET', key, cjson.encode(line), 'PX', util.lifetime(ctx, lasts))
  elseif stored then
    call('DEL', key)
  end
  return wait
end

-- For a tenant that has been given something back. The next fetch holds it again if it is still over.
function deferral.wake(ctx, tenant)
  for _, place in ipairs(cjson.decode(call('GET', keys.deferred(ctx, tenant)) or '[]')) do
    local t = tenants.peek(ctx, queues.load(ctx, place.queue, tenant), tenant)
    if t.held_until > 0 then
      tenants.touch(t)
      t.held_until, t.since = 0, min(t.since, ctx.now)
    end
  end
end

return deferral
