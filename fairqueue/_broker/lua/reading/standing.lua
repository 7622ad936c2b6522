-- What a worker must know of a queue on one shard, to choose among the shards. `across/calls.py` reads it.
local keys = require('call.keys')
local packing = require('call.packing')
local util = require('call.util')
local tenants = require('records.tenant')
local choosing = require('fairness.choosing')
local clock = require('fairness.clock')

-- is_told, is_ready; its clock and its highest `used`; of its next tenant, rank and used; the fewest slots
-- for its weight that a runnable tenant may have; weight and running of the runnable tenants; the
-- bystanders and their weight; its queued tasks and waiting tenants; milliseconds to its next timer, or -1;
-- its name; and '' or JSON of its claims. Virtual times are the common ones (`fairness/following.lua`).
local FORMAT = '<BBddddddddddddss'

local standing = {}

-- Of the tenants that this worker could start, whether or not they are at their share.
local function find_next(ctx, q, survey)
  local t, level = survey.best, 0
  if t and q.main_line.count - q.at_share == 1 and not (q.extra.lines or q.rules.by_cost) then
    level = t.running / t.weight
  end
  if q.at_share > 0 and (level > 0 or not t) then
    local id, held = util.first(keys.of_queue(q.key, 'at-share'))
    if id and (not t or held < level) then
      return t or tenants.peek(ctx, q, id), held
    end
  end
  return t, level
end

-- The queue's tenants must have been placed. `timer` is a time, or 0.
function standing.pack(ctx, q, worker, timer)
  local survey, base = choosing.survey(ctx, q, worker), q.extra.base or 0
  local t, level = find_next(ctx, q, survey)
  local is_open = not (q.is_paused or ctx.is_moving)
  if ctx.is_moving and q.queued > 0 then -- Nothing wakes a worker when a move is interrupted.
    timer = util.earlier(timer, ctx.now + 1000)
  end
  return packing.pack(FORMAT, clock.is_told(ctx, q) and 1 or 0, t and is_open and 1 or 0,
    base + q.clock, base + q.most_used, base + (t and clock.rank(t) or 0), base + (t and t.used or 0), level,
    is_open and survey.weight or 0, survey.running, q.bystanders, q.bystander_weight,
    q.queued, q.waiting_tenants,
    timer > 0 and math.max(0, timer - ctx.now) or -1, q.name,
    q.extra.claims and cjson.encode(q.extra.claims) or '')
end

return standing
