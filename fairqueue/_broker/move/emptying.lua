-- Finds the waiting tasks that may leave, in their order, and gives them to `move/departure.lua`.
local keys = require('call.keys')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local members = require('fairness.members')
local route = require('flow.route')
local strands = require('flow.strands')
local lanes = require('life.lanes')
local waiting = require('life.waiting')
local departure = require('move.departure')
local held_keys = require('move.held_keys')

local call = redis.call
local may_leave, send, send_scheduled = departure.may_leave, departure.send, departure.send_scheduled

-- Their strands wait for a task that is running.
local STAYING = { ['w:order'] = true, ['w:unique'] = true }
local STRANDS_TRIED, SCHEDULE_PAGE = 16, 50

local emptying = {}

local function pop_from_strands(ctx, holder, name)
  for _, entry in ipairs(call('ZRANGE', keys.lane(holder.q.key, holder.id, name), 0, STRANDS_TRIED - 1)) do
    local s = holder.lanes[name] and strands.of_entry(ctx, holder, name, entry)
    local task = s and tasks.load(ctx, s.state.ref)
    if s and (not task or may_leave(ctx, task)) then
      return route.take(ctx, s), true
    end
    local owner = task and held_keys.owner_ahead_of(ctx, task)
    if owner and send_scheduled(ctx, owner) then
      return nil, true
    end
  end
  return nil, false
end

local function oldest_lane(holder, stuck)
  local best
  for name, lane in pairs(holder.lanes) do
    if not (STAYING[name] or stuck[name]) and (not best or lanes.came_before(lane, holder.lanes[best])) then
      best = name
    end
  end
  return best
end

-- The holder's oldest task that may leave, out of its lane; and false if it has none that may.
local function pop_oldest(ctx, holder)
  local stuck = {}
  while true do
    local name = oldest_lane(holder, stuck)
    local task, has_changed
    if not name then
      return nil, false
    elseif tenants.is_lane_of_members(name) then
      local m = members.oldest(ctx, holder, name)
      has_changed = not m
      if m then
        task, has_changed = pop_oldest(ctx, m)
      end
      members.place(ctx, holder)
    elseif tenants.is_lane_of_strands(name) then
      task, has_changed = pop_from_strands(ctx, holder, name)
    else
      task = lanes.pop(ctx, holder, name, 'LPOP')
      has_changed = not task or may_leave(ctx, task)
      if not has_changed then
        lanes.put_back(ctx, holder.tenant or holder, task, 'LPUSH')
      end
    end
    if has_changed then
      return task, true
    end
    stuck[name] = true
  end
end

-- Returns how many of the tenants it came to, as a negative number if the last of those may have more.
function emptying.queued(ctx, queue, ...)
  local q = queues.load(ctx, queue)
  waiting.move_due(ctx, q, ctx.budget / 2)
  for done, id in ipairs({ ... }) do
    local t, has_more = tenants.load(ctx, q, id), true
    ctx.budget = math.max(ctx.budget, 1)
    while has_more and ctx.budget > 0 do
      if t.team then
        members.place(ctx, t)
      end
      local task
      task, has_more = pop_oldest(ctx, t)
      if task then
        send(ctx, t, task)
      end
    end
    if ctx.budget <= 0 then
      return has_more and -done or done
    end
  end
  return select('#', ...)
end

-- `skipped` is how many at the front of the schedule have to stay. Returns that again, or -1 at the end.
function emptying.scheduled(ctx, queue, skipped)
  local q = queues.load(ctx, queue)
  waiting.move_due(ctx, q, ctx.budget / 2)
  skipped = tonumber(skipped)
  local key = keys.of_queue(q.key, 'scheduled')
  local page = call('ZRANGE', key, skipped, skipped + SCHEDULE_PAGE - 1)
  for _, member in ipairs(page) do
    if ctx.budget <= 0 then
      break
    end
    local task = tasks.load(ctx, waiting.ref_in(member))
    if not (task and send_scheduled(ctx, task)) then
      skipped = skipped + 1
    end
  end
  return page[1] and skipped or -1
end

return emptying
