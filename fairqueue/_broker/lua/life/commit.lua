-- The end of a call that changes anything: every record that it has changed is written, once.
local keys = require('call.keys')
local util = require('call.util')
local member_records = require('records.member')
local queues = require('records.queue')
local tenants = require('records.tenant')
local wake = require('records.wake')
local clock = require('fairness.clock')
local index = require('fairness.index')
local route = require('flow.route')
local groups = require('life.groups')

local call = redis.call

local commit = {}

-- Has the queue swept from now on, until a sweep finds it idle.
function commit.mark_busy(ctx, q)
  q.is_busy = true
  call('ZADD', ctx.keys.busy, util.int(ctx.now), q.name)
  call('ZADD', ctx.keys.queues, util.int(ctx.now), q.name)
end

local function save_queue(ctx, q)
  local writes, count, has_tenants, shelf, changed = { false, false }, 0, false, q.shelf, q.changed
  for i = 1, #changed do
    local t = changed[i]
    if t.team or t.extra.has_team then
      member_records.save(t, tenants.is_idle(t))
    end
    if t.queued > 0 or not index.is_forgotten(t) then
      local packed = tenants.pack(t)
      if packed ~= t.stored then
        writes[count + 1], writes[count + 2], count, t.stored = t.id, packed, count + 2, packed
      end
      has_tenants, shelf[t.id] = true, t
    elseif t.stored then
      call('HDEL', q.key, t.id)
    end
  end
  -- A queue that a worker only looked at is not made: it may be a stock list, or one per worker.
  if not (q.stored or has_tenants or q.counts or q.is_paused or q.has_new_reports or q.extra.kept_by) then
    return
  end
  if not q.is_busy and (has_tenants or not q.stored) then
    commit.mark_busy(ctx, q)
  end
  local packed = queues.pack(q)
  if count > 0 or packed ~= q.stored then
    call('HSET', q.key, queues.FIELD, packed, unpack(writes, 1, count))
  end
  q.stored, shelf[queues.FIELD] = packed, q
  if q.counts then
    for counter, by in pairs(q.counts) do
      if by ~= 0 then
        call('HINCRBY', keys.of_queue(q.key, 'counts'), counter, util.int(by))
      end
    end
  end
  if q.wakes then
    wake.queue(ctx, q.name)
  end
end

-- Returns true if a group that the call has touched has more to do now.
function commit.save_all(ctx)
  local is_unfinished = (ctx.groups or ctx.runs) and groups.step_all(ctx)
  route.save_all(ctx)
  for _, q in pairs(ctx.queues) do
    index.place_changed(ctx, q)
    if clock.rebase_if_due(q) then
      index.place_changed(ctx, q)
    end
    save_queue(ctx, q)
  end
  return is_unfinished
end

return commit
