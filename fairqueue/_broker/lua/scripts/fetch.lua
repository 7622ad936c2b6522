-- Ends the leases of finished tasks, and starts tasks in a worker's free slots.
-- Arguments
--   worker, number   new leases are numbered from `number`
--   free             how many to start at most
--   strict           '1' to empty each queue before the next, else they are served in rotation
--   queues           their names, joined by spaces; or '*id:length' for a subscription
--   kept             '', or its slots and then its queues that keep some, joined by spaces
--   any number of: a lease's number, outcome, microseconds run, detail
-- Returns {now, milliseconds until another call could start more (0: at once, -1: only when woken),
--          the queues that have new reports, joined by spaces,
--          and for each task that started: its ref, its record, its overflow}.
-- Fails with FQ_SUBSCRIPTION, before any write, if the subscription has to be stored.
local util = require('call.util')
local capacity = require('records.capacity')
local queues = require('records.queue')
local tasks = require('records.task')
local workers = require('records.worker')
local index = require('fairness.index')
local keeping = require('fairness.keeping')
local route = require('flow.route')
local serving = require('flow.serving')
local commit = require('life.commit')
local ending = require('life.ending')
local groups = require('life.groups')
local starting = require('life.starting')
local subscriptions = require('upkeep.subscriptions')
local timers = require('upkeep.timers')

local earlier = util.earlier

local NONE = {}
local FIRST_ENDING = 7
-- How soon a worker looks again while a move stops all starts. Nothing wakes it if the move is killed.
local MOVING_MS = 1000

-- Adds each task that starts to the reply. Returns how many.
local function fill_slots(ctx, worker, sources, request, reply)
  local started, at, dry = 0, 1, 0
  while started < request.free and dry < #sources and ctx.budget > 0 do
    local q, task, record = sources[at], nil, nil
    if not q.is_dry then
      task, record = starting.start_next(ctx, q, worker, util.int(request.number + started))
    end
    if task then
      -- A start may let in the work of a queue that was dry.
      started, dry, worker.fence = started + 1, 0, request.number + started + 1
      for _, slots in ipairs(worker.kept or NONE) do
        capacity.take_slot(slots)
      end
      local last = #reply
      reply[last + 1], reply[last + 2], reply[last + 3] = task.ref, record, tasks.read_overflow(ctx, task)
    elseif ctx.budget > 0 then
      q.is_dry, dry = true, dry + 1
    end
    if not (task and request.is_strict) then
      at = at % #sources + 1
    end
  end
  return started
end

-- Returns when time alone could give one of the queues work, or 0.
local function plan_wake_ups(ctx, worker, sources, request, started)
  local again_at, is_full = 0, started == request.free
  for _, q in ipairs(sources) do
    local timer = earlier(timers.next_at(ctx, q), q.queued > 0 and ctx.resource_timer or 0)
    local has_work = not q.is_dry and q.queued > q.held or q.has_work_for_others and started > 0
      or q.is_kept_back and keeping.passes_on(ctx, q, worker)
    -- A worker that is now full hands what is left, and the timers, to an idle one.
    q.wakes = not q.is_paused and (has_work or is_full and timer > 0)
    again_at = earlier(again_at, timer)
    if request.subscription and not q.is_kept_back then
      subscriptions.note_visit(ctx, request.subscription, q, timer, request.is_strict)
    end
  end
  return again_at
end

local function queues_with_reports(ctx, sources)
  local names = ''
  for _, q in pairs(ctx.queues) do
    if q.has_new_reports then
      names = names .. q.name .. ' '
    end
  end
  for _, q in ipairs(sources) do
    q.has_new_reports = false
  end
  return names
end

-- The names of the queues to look at, and whether a subscription has more that are ready.
local function name_sources(ctx, worker, request, text)
  local names = {}
  if ctx.is_moving then
    request.subscription = nil
  elseif request.subscription and worker.kept and not keeping.is_open(worker.kept) then
    request.subscription = nil -- Only the queues that keep slots can have a task for one.
    for i, slots in ipairs(worker.kept) do
      names[i] = slots.q.name
    end
  elseif request.subscription then
    return subscriptions.next_queues(ctx, request.subscription, request.free)
  else
    for name in string.gmatch(text, '%S+') do
      names[#names + 1] = name
    end
  end
  return names, false
end

return function(ctx, args)
  local subscription, length = subscriptions.parse(args[5])
  if subscription and subscriptions.length(ctx, subscription) ~= length then
    return redis.error_reply('FQ_SUBSCRIPTION missing')
  end
  local request = {
    number = tonumber(args[2]), free = tonumber(args[3]), is_strict = args[4] == '1',
    subscription = subscription,
  }
  local worker = ending.end_leases(ctx, args[1], args, FIRST_ENDING)
  if request.number < worker.fence then
    request.free = 0
  end
  -- A finished item makes room for the next, which this very call can start.
  local is_behind = ctx.runs and groups.step_all(ctx)

  if args[6] ~= '' then
    worker.kept = keeping.open(ctx, worker.id, args[6], #worker.deletes)
    for _, slots in ipairs(worker.kept) do
      index.place_changed(ctx, slots.q)
    end
  end
  local sources, has_more = name_sources(ctx, worker, request, args[5])
  local budget = ctx.budget
  for i, name in ipairs(sources) do
    sources[i] = queues.load(ctx, name)
  end
  ctx.budget = budget -- Or a worker that names very many queues could start nothing.
  serving.catch_up(ctx)
  for _, q in ipairs(sources) do
    timers.catch_up(ctx, q)
  end

  local reply = { ctx.now, -1, '' }
  local started = fill_slots(ctx, worker, sources, request, reply)
  route.save_all(ctx)
  is_behind = is_behind or ctx.budget <= 0
  local again_at = plan_wake_ups(ctx, worker, sources, request, started)
  if request.subscription then
    local is_full = started == request.free
    again_at = earlier(again_at, subscriptions.finish_fetch(ctx, subscription, has_more, is_full))
  end
  is_behind = ctx.runs and groups.step_all(ctx) or is_behind
  for _, q in pairs(ctx.queues) do
    index.forget_debtors(ctx, q, 4)
  end
  reply[3] = queues_with_reports(ctx, sources)
  workers.save(ctx, worker, true)
  for _, slots in ipairs(worker.kept or NONE) do
    capacity.save(ctx, slots)
  end
  commit.save_all(ctx)

  if is_behind then
    reply[2] = 0
  elseif ctx.is_moving then
    reply[2] = MOVING_MS
  elseif again_at > 0 then
    reply[2] = math.max(0, again_at - ctx.now)
  end
  return reply
end
