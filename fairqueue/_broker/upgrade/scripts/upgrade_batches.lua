-- Lets the tasks of layout 1's groups and fan-outs into layout 2, as far as their width allows. They stay
-- where they are until then, so its workers and its `get()` and `cancel()` go on working on them.
--   batches            their ids
--   batch:ID           the state that `life/runs.lua` lists, and `skew`. A plain group has no `width`.
--   batch:ID:arrivals  queue tenant lane eta deadline inherited cost item id name payload
-- Arguments: the cursor that the last call returned, at first '0'; and a queue whose batches are to be
-- cancelled, or '', with a tenant or ''.
-- Returns {how many tasks it let in, the cursor or '' at the end}.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local allowance = require('limits.allowance')
local commit = require('life.commit')
local reports = require('life.reports')
local runs = require('life.runs')
local layout1 = require('upgrade.layout1')

local call = redis.call

local function parse(ctx, text, skew)
  local queue, tenant, lane, eta, deadline, inherited, cost, item, id, name, payload_at =
    string.match(text, '^(%S+) (%S+) (%S+) (%d+) (%d+) (%d+) (%S+) (%S+) (%S+) (%S+) ()')
  local task = {
    id = id, queue = queue, tenant = tenant, lane = lane, name = name, item = item ~= '-' and item,
    due = eta == '0' and ctx.now or math.max(ctx.now, eta + skew), seq = 0, tries = 0, cost = tonumber(cost),
    deadline = util.earlier(deadline ~= '0' and math.max(1, deadline + skew), tonumber(inherited)),
  }
  tasks.set_payload(task, string.sub(text, payload_at))
  return task
end

local function may_let_in(ctx, state)
  if state.left == 0 then
    return false
  elseif not state.width or runs.stop_reason(ctx, state) then
    return true
  end
  return runs.has_room(state, state.left)
end

local function let_in(ctx, text, state)
  local task, reason = parse(ctx, text, state.skew), runs.stop_reason(ctx, state)
  local tenant = layout1.load_tenant(ctx, layout1.load_queue(ctx, task.queue), task.tenant)
  layout1.adjust(tenant, 'scheduled', -1)
  layout1.adjust(tenant, 'bytes', -#text)
  if reason then
    local t = layout1.hand_over(ctx, task)
    queues.count(t.q, reason)
    reports.add_task(ctx, t, task, reason)
    return
  elseif task.item then
    runs.hold_item(ctx, task.item)
  end
  task.is_deferred = allowance.is_deferred(ctx, tenants.settings(ctx, tenants.owner_of(ctx, task)))
  layout1.store(ctx, task)
end

local function is_owned_by(ctx, id, queue, tenant)
  local text = call('LINDEX', keys.run(ctx, id, 'arrivals'), '0') or ''
  local its_queue, its_tenant = string.match(text, '^(%S+) (%S+)')
  return its_queue == queue and (tenant == '' or its_tenant == tenant)
end

local function step(ctx, run, cancelled_queue, cancelled_tenant)
  local state, moved = run.state, 0
  if cancelled_queue ~= '' and is_owned_by(ctx, run.id, cancelled_queue, cancelled_tenant) then
    state.cancelled = true
  end
  while ctx.budget > 0 and may_let_in(ctx, state) do
    local text = call('LPOP', keys.run(ctx, run.id, 'arrivals'))
    state.left = text and state.left - 1 or 0
    if text then
      let_in(ctx, text, state)
      moved = moved + 1
    end
  end
  if state.width then
    runs.finish_if_over(ctx, run)
  else
    ctx.runs[run.id] = nil
    if state.left > 0 then
      call('SET', keys.run(ctx, run.id), cjson.encode(state))
    else
      call('DEL', keys.run(ctx, run.id))
    end
  end
  return moved
end

return function(ctx, args)
  local key, cursor, moved = layout1.key(ctx, 'batches'), args[1], 0
  local page = call('ZSCAN', key, cursor, 'COUNT', '20')
  for i = 1, #page[2], 2 do
    local id = page[2][i]
    local run = runs.load(ctx, id)
    moved = moved + (run and step(ctx, run, args[2], args[3]) or 0)
    if not run or run.state.left == 0 and (run.state.done or not run.state.deadline) then
      call('ZREM', key, id)
    end
  end
  cursor = util.cursor_after(ctx, page, cursor)
  layout1.save(ctx)
  commit.save_all(ctx)
  return { moved, cursor }
end
