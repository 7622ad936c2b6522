-- Moves part of a queue from layout 1: its pause, reports, schedule and lanes. When nothing is left, its
-- totals follow and its keys go.
-- Arguments: queue; the cursor over its tenants that the last call returned, at first '0'.
-- Returns {how many tasks it moved, the cursor or '' at the end}.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local task_text = require('records.task_text')
local tenants = require('records.tenant')
local commit = require('life.commit')
local reports = require('life.reports')
local layout1 = require('upgrade.layout1')

local call = redis.call

local KEY_ENDINGS = {
  ':counts', ':tenants', ':oldest', ':expiry', ':timers', ':shed', ':debtors', ':wake', ':rank:', ':used:',
}

-- `paused_in_2` is a field of this module's own, which layout 1 keeps and ignores.
local function follow_pause(old, q)
  if old.state.paused ~= old.state.paused_in_2 then
    q.is_paused, old.state.paused_in_2 = old.state.paused or false, old.state.paused
    q.wakes = not q.is_paused
  end
end

local function move_reports(ctx, old, q)
  local list, moved = old.key .. ':reports', 0
  local lapsed = util.members_up_to(list .. ':claims', ctx.now, 1)[1]
  local source = lapsed and list .. ':' .. lapsed or list
  while ctx.budget > 0 do
    local report = call('LPOP', source)
    if not report and source == list then
      break
    elseif not report then
      call('ZREM', list .. ':claims', lapsed)
      source = list
    else
      local kind, at = string.match(report, '^(%S+) ()')
      local task = task_text.read(report, at, true)
      if task then
        reports.add_task(ctx, tenants.owner_of(ctx, task), task, kind)
      else
        reports.add(ctx, q, kind, string.sub(report, at))
      end
      moved, ctx.budget = moved + 1, ctx.budget - 1 - #report / 4096
    end
  end
  return moved
end

local function move_schedule(ctx, old)
  local key, moved = old.key .. ':scheduled', 0
  while ctx.budget > 0 do
    local member = call('ZPOPMIN', key)[1]
    if not member then
      break
    end
    local task = task_text.read(member, 15, true)
    local tenant = layout1.load_tenant(ctx, old, task.tenant)
    layout1.adjust(tenant, 'scheduled', -1)
    layout1.adjust(tenant, 'bytes', -(#member - 17 - #task.queue - #task.tenant - #task.lane))
    layout1.store(ctx, task)
    moved = moved + 1
  end
  return moved
end

local function move_lane(ctx, tenant, name)
  local old, lanes, moved = tenant.old, tenant.state.lanes, 0
  local key = old.key .. ':lane:' .. tenant.id .. ':' .. name
  local front = old.name .. ' ' .. tenant.id .. ' ' .. name
  while ctx.budget > 0 do
    local text = call('LPOP', key)
    if not text then
      layout1.adjust(tenant, 'queued', -lanes[name].size)
      lanes[name] = nil
      break
    end
    lanes[name].size, moved = lanes[name].size - 1, moved + 1
    layout1.adjust(tenant, 'queued', -1)
    layout1.adjust(tenant, 'bytes', -#text)
    -- Bytes that are no task go to a worker all the same, which sets them aside as dead.
    layout1.store(ctx, task_text.read(front .. ' ' .. text, 1, true)
      or task_text.read(string.format('%s %d 0 0 0 0 0 - - - ', front, ctx.now) .. text, 1))
  end
  return moved
end

local function move_lanes(ctx, tenant)
  local names, moved = {}, 0
  for name in pairs(tenant.state.lanes) do
    names[#names + 1] = name
  end
  for _, name in ipairs(names) do
    moved = moved + move_lane(ctx, tenant, name)
  end
  for _, name in ipairs(next(tenant.state.lanes) and {} or names) do
    layout1.unlist(tenant, name)
  end
  return moved
end

local function is_empty(old)
  return call('EXISTS', old.key .. ':tenants', old.key .. ':scheduled', old.key .. ':reports',
    old.key .. ':reports:claims') == 0
end

local function fold(ctx, old, q)
  local counts = call('HGETALL', old.key .. ':counts')
  for i = 1, #counts, 2 do
    call('HINCRBY', keys.of_queue(q.key, 'counts'), counts[i], counts[i + 1])
  end
  for _, ending in ipairs(KEY_ENDINGS) do
    call('UNLINK', old.key .. ending)
  end
  call('SREM', layout1.key(ctx, 'reporting'), old.name)
  -- A pause must go on holding for the workers of layout 1.
  if not (old.state and old.state.paused) then
    call('DEL', old.key)
    call('SREM', layout1.key(ctx, 'queues'), old.name)
  end
end

return function(ctx, args)
  local old, q, cursor = layout1.load_queue(ctx, args[1]), queues.load(ctx, args[1]), args[2]
  if old.state then
    follow_pause(old, q)
  end
  local moved = move_reports(ctx, old, q) + move_schedule(ctx, old)
  local page = call('HSCAN', old.key .. ':tenants', cursor, 'COUNT', '20')
  for i = 1, #page[2], 2 do
    local budget = ctx.budget
    if budget > 0 then
      local tenant = layout1.load_tenant(ctx, old, page[2][i])
      if not next(tenant.state.lanes) then
        ctx.budget = budget -- Or a page of tenants that are done could use the whole budget.
      end
      moved = moved + move_lanes(ctx, tenant)
    end
  end
  cursor = util.cursor_after(ctx, page, cursor)
  layout1.save(ctx)
  if is_empty(old) then
    fold(ctx, old, q)
    queues.count(q, 'ejected', 0) -- The queue now exists in layout 2, if only for its totals.
  end
  commit.save_all(ctx)
  return { moved, cursor }
end
