-- A pass over all of a queue's tenants, in steps: after a change of policy, a rebase or a clock step.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tenants = require('records.tenant')
local shedding = require('limits.shedding')
local members = require('fairness.members')
local settings = require('fairness.settings')

local call = redis.call

local passes = {}

-- The next sweep of the queue takes the first step.
function passes.begin(ctx, q)
  q.extra.pass = '0'
  call('ZADD', ctx.keys.busy, 'XX', util.int(ctx.now), q.name)
end

local function recheck(ctx, q, id)
  local t = tenants.load(ctx, q, id)
  settings.recheck(ctx, t)
  if t.lanes[tenants.HELD_MEMBERS] then
    members.review(ctx, t, 4)
  end
  if util.is_from_the_future(ctx, t.extra.shed_at or t.extra.above) then
    shedding.reset(t)
  end
end

function passes.step(ctx, q)
  local extra = q.extra
  if extra.pass == '0' then
    -- In a queue of very many tenants, those that are held should not wait for the whole pass.
    for _, id in ipairs(call('ZRANGE', keys.of_queue(q.key, 'timers'), '-16', '-1')) do
      recheck(ctx, q, id)
    end
  end
  local page = call('HSCAN', q.key, extra.pass, 'COUNT', '24')
  for i = 1, #page[2], 2 do
    if page[2][i] ~= queues.FIELD then
      recheck(ctx, q, page[2][i])
    end
  end
  extra.pass = page[1]
  if extra.pass == '0' then
    extra.pass, extra.is_rebasing, extra.shift = nil, nil, nil
  end
end

return passes
