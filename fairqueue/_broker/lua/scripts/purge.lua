-- Revokes some of the waiting tasks of a queue, or of one tenant in it. A fan-out that loses an item so
-- is cancelled whole.
-- Arguments: queue; tenant or ''; the cursors that the last call returned, at first all '0'.
-- Returns {how many of those it revoked, then the cursors over groups, tenants and the schedule}.
-- A cursor is '' when its pass is complete.
local keys = require('call.keys')
local util = require('call.util')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local commit = require('life.commit')
local dropping = require('life.dropping')
local groups = require('life.groups')
local lanes = require('life.lanes')
local runs = require('life.runs')
local waiting = require('life.waiting')

local call = redis.call

local function revoke(ctx, t, task)
  local run = task.item and runs.of_item(ctx, task.item)
  if run then
    run.state.cancelled = true
  end
  dropping.drop(ctx, t, task, 'revoked')
end

local function cancel_groups(ctx, q, tenant, cursor)
  local page = call('ZSCAN', ctx.keys.groups, cursor, 'COUNT', '20')
  for i = 1, #page[2], 2 do
    local id, due = page[2][i], tonumber(page[2][i + 1])
    local is_named = groups.holds_items_of(ctx, id, q.name, tenant)
    -- One that is still letting its tasks in is helped along, so that they are found in their lanes.
    local group = (is_named or due <= ctx.now) and groups.load(ctx, id)
    if group and is_named then
      local run = runs.load(ctx, group.state.run)
      group.state.cancelled = true
      if run then
        run.state.cancelled = true
      end
    end
  end
  return util.cursor_after(ctx, page, cursor)
end

local function empty_lanes(ctx, q, tenant, cursor)
  local page = tenant and { '0', { tenant } } or call('HSCAN', q.key, cursor, 'COUNT', '20')
  for i = 1, #page[2], 2 do
    local budget = ctx.budget
    local t = budget > 0 and page[2][i] ~= queues.FIELD and tenants.load(ctx, q, page[2][i])
    if t and not next(t.lanes) then
      ctx.budget = budget -- Or a page of tenants that are done could use the whole budget.
    end
    while t and ctx.budget > 0 and next(t.lanes) do
      local task = lanes.pop(ctx, t, next(t.lanes), 'LPOP')
      if task then
        revoke(ctx, t, task)
      end
    end
  end
  return util.cursor_after(ctx, page, cursor)
end

local function empty_schedule(ctx, q, tenant, cursor)
  local key = keys.of_queue(q.key, 'scheduled')
  local page = call('ZSCAN', key, cursor, 'MATCH', waiting.schedule_pattern(tenant), 'COUNT', '50')
  for i = 1, #page[2], 2 do
    local task = ctx.budget > 0 and tasks.load(ctx, waiting.ref_in(page[2][i]))
    if task and task.state == tasks.SCHEDULED then
      waiting.take_out(ctx, task, function(t)
        revoke(ctx, t, task)
      end)
    end
  end
  return util.cursor_after(ctx, page, cursor)
end

return function(ctx, args)
  local q, tenant = queues.load(ctx, args[1]), args[2] ~= '' and args[2]
  local groups_at, tenants_at, schedule_at = args[3], args[4], args[5]
  local owner = tenant and tenants.peek(ctx, q, tenant) or q
  local before = owner.queued + owner.scheduled + owner.staged
  if groups_at ~= '' then
    groups_at = cancel_groups(ctx, q, tenant, groups_at)
  elseif tenants_at ~= '' then
    tenants_at = empty_lanes(ctx, q, tenant, tenants_at)
  elseif schedule_at ~= '' then
    schedule_at = empty_schedule(ctx, q, tenant, schedule_at)
  end
  -- A cancelled group gives up its tasks in steps, so the pass over groups stays until it has.
  if commit.save_all(ctx) then
    groups_at = args[3] ~= '' and args[3] or '0'
  end
  return { before - owner.queued - owner.scheduled - owner.staged, groups_at, tenants_at, schedule_at }
end
