-- Lends a worker some of a queue's reports. They go to another if its lease on them lapses.
-- Arguments: queue; the new lease's name; the name of a lease whose reports are all made, or '';
-- '1' to take more.
-- Returns for each report: its kind, its task's ref or its run, and that task's record and overflow.
local keys = require('call.keys')
local util = require('call.util')
local tasks = require('records.task')
local commit = require('life.commit')
local reports = require('life.reports')

local call = redis.call

local MOST_REPORTS, LONGEST_LEASE_MS = 40, 61000

local function finish_lease(ctx, queue_key, name)
  local key = keys.lent_reports(queue_key, name)
  for _, report in ipairs(call('LRANGE', key, 0, -1)) do
    reports.forget(ctx, report)
  end
  call('DEL', key)
  call('ZREM', keys.of_queue(queue_key, 'report-leases'), name)
end

local function take_over_lapsed(ctx, queue_key, mine)
  local leases = keys.of_queue(queue_key, 'report-leases')
  util.pull_back(leases, ctx.now + LONGEST_LEASE_MS)
  local lapsed = util.members_up_to(leases, ctx.now, 1)[1]
  if lapsed then
    call('ZREM', leases, lapsed)
    if call('EXISTS', keys.lent_reports(queue_key, lapsed)) == 1 then
      call('RENAME', keys.lent_reports(queue_key, lapsed), mine)
    end
  end
end

local function add(ctx, reply, report)
  local kind, name, task = reports.open(ctx, report)
  local last = #reply
  reply[last + 1], reply[last + 2] = kind, name
  reply[last + 3] = task and tasks.pack(task) or ''
  reply[last + 4] = task and tasks.read_overflow(ctx, task) or ''
end

local function lend(ctx, queue_key, name)
  local mine, reply = keys.lent_reports(queue_key, name), {}
  if call('EXISTS', mine) == 0 then
    take_over_lapsed(ctx, queue_key, mine)
  end
  -- The lease holds reports already if it took over a lapsed one, or if its last reply was lost.
  local held = call('LRANGE', mine, 0, -1)
  for _, report in ipairs(held) do
    add(ctx, reply, report)
  end
  while not held[1] and ctx.budget > 0 and #reply < 4 * MOST_REPORTS do
    local report = call('LMOVE', keys.of_queue(queue_key, 'reports'), mine, 'LEFT', 'RIGHT')
    if not report then
      break
    end
    add(ctx, reply, report)
  end
  if reply[1] then
    call('ZADD', keys.of_queue(queue_key, 'report-leases'), util.int(ctx.now + reports.lease_ms(ctx)), name)
  end
  return reply
end

return function(ctx, args)
  local queue_key, budget = keys.queue(ctx, args[1]), ctx.budget
  if args[3] ~= '' then
    finish_lease(ctx, queue_key, args[3])
  end
  ctx.budget = budget
  local reply = args[4] == '1' and lend(ctx, queue_key, args[2]) or {}
  if call('EXISTS', keys.of_queue(queue_key, 'reports'), keys.of_queue(queue_key, 'report-leases')) == 0 then
    call('SREM', ctx.keys.reporting, args[1])
  end
  commit.save_all(ctx)
  return reply
end
