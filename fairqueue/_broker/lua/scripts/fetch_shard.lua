-- As `fetch`, for one shard of a Cluster. It starts tasks of one queue, and says how some queues stand.
-- Arguments
--   worker, number, free   as for `fetch`
--   queue                  the one to start tasks of, or ''
--   watched                queues to report on besides those that it touches, joined by spaces
--   view                   JSON of what the worker knows:
--     queues   for some, on the other shards: clock, and the sums of their standings' counts
--     limit    the least rank there. A tenant that is well past it does not start.
--     insists  a tenant may pass its share, since no other shard has had a task
--     has_suspect   it runs one from another shard
--     kept     see `fairness/keeping.lua`
--     answer   see `flow/asking.lua`
--   any number of endings, as for `fetch`
-- Returns {now, milliseconds until a resource needs a call (0: anything does, at once; -1: never),
--          the queues that have new reports, joined by spaces; what `reading/standing.lua` packs for each;
--          the letters that it lends; '' or JSON of a request; 1 if the first task is the answer's;
--          1 if only kept slots are left; how many suspects it runs from here;
--          and for each task that started: its ref, its record, its overflow}.
local util = require('call.util')
local capacity = require('records.capacity')
local mail = require('records.mail')
local queues = require('records.queue')
local tasks = require('records.task')
local workers = require('records.worker')
local following = require('fairness.following')
local index = require('fairness.index')
local keeping = require('fairness.keeping')
local asking = require('flow.asking')
local route = require('flow.route')
local serving = require('flow.serving')
local strands = require('flow.strands')
local commit = require('life.commit')
local ending = require('life.ending')
local groups = require('life.groups')
local starting = require('life.starting')
local standing = require('reading.standing')
local timers = require('upkeep.timers')

local NONE, FIRST_ENDING, FEW_QUEUES = {}, 7, 4

-- Of many, only those that have tenants here.
local function load_watched(ctx, text)
  local names, budget = {}, ctx.budget
  for name in string.gmatch(text, '%S+') do
    names[#names + 1] = name
  end
  local busy = #names > FEW_QUEUES and redis.call('ZMSCORE', ctx.keys.busy, unpack(names))
  for i, name in ipairs(names) do
    if not busy or busy[i] then
      queues.load(ctx, name)
    end
  end
  ctx.budget = budget
end

local function keep_time(ctx)
  local loaded = {} -- A task that falls due may have a key in a further queue.
  for _, q in pairs(ctx.queues) do
    loaded[#loaded + 1] = q
  end
  for _, q in ipairs(loaded) do
    local elsewhere = ctx.view.queues[q.name]
    if elsewhere and elsewhere.clock then
      following.tell(ctx, q, elsewhere)
    end
    timers.catch_up(ctx, q)
  end
end

-- `slots` is what the call fills: `number` and `free` as given, how many it has `started`, and their `tasks`.
local function next_lease(slots)
  return util.int(slots.number + slots.started)
end

local function add_task(ctx, worker, slots, task, record)
  local all, last = slots.tasks, #slots.tasks
  all[last + 1], all[last + 2], all[last + 3] = task.ref, record, tasks.read_overflow(ctx, task)
  slots.started = slots.started + 1
  worker.fence = slots.number + slots.started
  for _, kept in ipairs(worker.kept or NONE) do
    capacity.take_slot(kept)
  end
end

-- Returns true if a task has started under the answer's hold.
local function take_answer(ctx, worker, slots, answer)
  local s, task, record = strands.load_by_id(ctx, answer.strand), nil, nil
  if slots.free > 0 and asking.fits(ctx, s, answer, worker) then
    task, record = starting.start_held(ctx, s, worker, next_lease(slots), answer)
  end
  if task then
    add_task(ctx, worker, slots, task, record)
  end
  asking.take_answer(ctx, s, answer)
  return task ~= nil
end

local function fill_slots(ctx, q, worker, slots)
  while slots.started < slots.free do
    local task, record = starting.start_next(ctx, q, worker, next_lease(slots))
    if not task then
      return
    end
    add_task(ctx, worker, slots, task, record)
  end
end

-- A worker that leaves work behind, or that is full and so will miss a timer, hands that to an idle one.
local function plan_wake_up(ctx, q, worker, slots)
  local has_timer = timers.next_at(ctx, q) > 0 or ctx.resource_timer > 0
  -- A worker that keeps slots may end up starting nothing, and would then be woken by its own token.
  local has_work = q.main_line.count > 0 and not (ctx.request or worker.kept and slots.started == 0)
    or q.has_work_for_others and slots.started > 0
  q.wakes = not q.is_paused and (has_work or slots.started == slots.free and has_timer)
end

-- Returns the queues that have new reports, and every queue's standing.
local function report_on_queues(ctx, worker)
  local reporting, standings, budget = '', {}, ctx.budget
  for _, q in pairs(ctx.queues) do
    ctx.budget = 16 -- Each is reported on, however the call has gone.
    index.place_changed(ctx, q)
    index.forget_debtors(ctx, q, 4)
    standings[#standings + 1] = standing.pack(ctx, q, worker, timers.next_at(ctx, q))
    if q.has_new_reports then
      reporting, q.has_new_reports = reporting .. q.name .. ' ', false
    end
  end
  ctx.budget = budget
  return reporting, standings
end

local function again_in(ctx, is_behind)
  if is_behind then
    return 0
  end
  return ctx.resource_timer > 0 and math.max(0, ctx.resource_timer - ctx.now) or -1
end

return function(ctx, args)
  local number, view = tonumber(args[2]), cjson.decode(args[6])
  ctx.view, ctx.lends_mail = view, true
  local worker = ending.end_leases(ctx, args[1], args, FIRST_ENDING)
  local free = number >= worker.fence and not ctx.is_moving and tonumber(args[3]) or 0
  local slots = { number = number, free = free, started = 0, tasks = {} }
  local other_suspects = view.has_suspect and 1 or 0
  worker.suspects = worker.suspects + other_suspects
  local is_behind = ctx.runs and groups.step_all(ctx)
  local source = args[4] ~= '' and queues.load(ctx, args[4])
  load_watched(ctx, args[5])
  worker.kept = view.kept and keeping.open_across(ctx, view.kept)
  serving.catch_up(ctx)
  keep_time(ctx)

  local has_used_hold = view.answer and take_answer(ctx, worker, slots, view.answer)
  if source then
    fill_slots(ctx, source, worker, slots)
  end
  route.save_all(ctx)
  is_behind = ctx.budget <= 0 or is_behind
  is_behind = ctx.runs and groups.step_all(ctx) or is_behind
  if source and free > 0 then
    plan_wake_up(ctx, source, worker, slots)
  end
  local is_kept_back = source and free > 0 and source.is_kept_back
  local reporting, standings = report_on_queues(ctx, worker)
  worker.suspects = worker.suspects - other_suspects
  workers.save(ctx, worker, true)
  commit.save_all(ctx)
  return {
    ctx.now, again_in(ctx, is_behind), reporting, standings, mail.lend(ctx),
    ctx.request and cjson.encode(ctx.request) or '', has_used_hold and 1 or 0, is_kept_back and 1 or 0,
    worker.suspects, unpack(slots.tasks),
  }
end
