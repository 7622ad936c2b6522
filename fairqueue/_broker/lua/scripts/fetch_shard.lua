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

local NONE, FIRST_ENDING, FEW_QUEUES, FIRST_TASK = {}, 7, 4, 10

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

local function count_started(reply)
  return (#reply - FIRST_TASK + 1) / 3
end

local function add_task(ctx, worker, number, reply, task, record)
  local last = #reply
  reply[last + 1], reply[last + 2], reply[last + 3] = task.ref, record, tasks.read_overflow(ctx, task)
  worker.fence = number + count_started(reply)
  for _, slots in ipairs(worker.kept or NONE) do
    capacity.take_slot(slots)
  end
end

local function take_answer(ctx, worker, number, free, reply)
  local answer = ctx.view.answer
  local s = strands.load_by_id(ctx, answer.strand)
  if free > 0 and asking.fits(ctx, s, answer, worker) then
    local task, record = starting.start_held(ctx, s, worker, util.int(number), answer)
    if task then
      reply[7] = 1
      add_task(ctx, worker, number, reply, task, record)
    end
  end
  asking.take_answer(ctx, s, answer)
end

local function fill_slots(ctx, q, worker, number, free, reply)
  while count_started(reply) < free do
    local task, record = starting.start_next(ctx, q, worker, util.int(number + count_started(reply)))
    if not task then
      return
    end
    add_task(ctx, worker, number, reply, task, record)
  end
end

local function report_on_queues(ctx, worker, reply)
  local budget = ctx.budget
  for _, q in pairs(ctx.queues) do
    ctx.budget = 16 -- Each is reported on, however the call has gone.
    index.place_changed(ctx, q)
    index.forget_debtors(ctx, q, 4)
    table.insert(reply[4], standing.pack(ctx, q, worker, timers.next_at(ctx, q)))
    if q.has_new_reports then
      reply[3], q.has_new_reports = reply[3] .. q.name .. ' ', false
    end
  end
  ctx.budget = budget
end

return function(ctx, args)
  local number, view = tonumber(args[2]), cjson.decode(args[6])
  ctx.view, ctx.lends_mail = view, true
  local worker = ending.end_leases(ctx, args[1], args, FIRST_ENDING)
  local free = number >= worker.fence and not ctx.is_moving and tonumber(args[3]) or 0
  local other_suspects = view.has_suspect and 1 or 0
  worker.suspects = worker.suspects + other_suspects
  local is_behind = ctx.runs and groups.step_all(ctx)
  local source = args[4] ~= '' and queues.load(ctx, args[4])
  load_watched(ctx, args[5])
  worker.kept = view.kept and keeping.open_across(ctx, view.kept)
  serving.catch_up(ctx)
  keep_time(ctx)

  local reply = { ctx.now, -1, '', {}, {}, '', 0, 0, 0 }
  if view.answer then
    take_answer(ctx, worker, number, free, reply)
  end
  if source then
    fill_slots(ctx, source, worker, number, free, reply)
  end
  route.save_all(ctx)
  is_behind = ctx.budget <= 0 or is_behind
  is_behind = ctx.runs and groups.step_all(ctx) or is_behind
  if source and free > 0 then
    -- A worker that leaves work behind, or that is full and so will miss a timer, hands that to an idle one.
    local started = count_started(reply)
    local has_timer = timers.next_at(ctx, source) > 0 or ctx.resource_timer > 0
    -- A worker that keeps slots may end up starting nothing, and would then be woken by its own token.
    local has_work = source.main_line.count > 0 and not (ctx.request or worker.kept and started == 0)
      or source.has_work_for_others and started > 0
    source.wakes = not source.is_paused and (has_work or started == free and has_timer)
    reply[8] = source.is_kept_back and 1 or 0
  end
  report_on_queues(ctx, worker, reply)
  worker.suspects = worker.suspects - other_suspects
  reply[9] = worker.suspects
  workers.save(ctx, worker, true)
  commit.save_all(ctx)
  reply[2] = is_behind and 0 or ctx.resource_timer > 0 and math.max(0, ctx.resource_timer - ctx.now) or -1
  reply[5], reply[6] = mail.lend(ctx), ctx.request and cjson.encode(ctx.request) or ''
  return reply
end
