-- Ends the leases of finished tasks, and starts tasks in a worker's free slots.
-- Arguments
--   worker, number   new leases are named worker.number, worker.number+1 and so on
--   free             how many to start at most
--   strict           '1' to empty each queue before the next, else they take turns
--   queues           their names, joined by spaces
--   any number of: lease, outcome, microseconds run, detail
-- Returns {milliseconds until another call could start more (0: at once, -1: only when woken),
--          1 if there are tasks to report, then a parcel for each task that started}.
--@include choosing
--@include endings

write_even_if_full()
local worker, number, free, strict = take(), take_number(), take_number(), take() == '1'
local queues = {}
for name in string.gmatch(take(), '%S+') do
  queues[#queues + 1] = load_queue(name)
end

for id in take do
  local lease, outcome, took_us, detail = load_lease(id), take(), take_number(), take()
  if lease then
    end_lease(lease, outcome, took_us, detail)
  end
end
-- A finished item makes room for the next, which this very call can start.
local is_behind = save_batches()
open_batches = {}

for _, q in ipairs(queues) do
  is_behind = catch_up(q) or is_behind
  q.is_asked = true
end

local reply, at, dry = { -1, 0 }, 1, 0
while #reply - 2 < free and dry < #queues and budget > 0 do
  local q = queues[at]
  local parcel = not q.is_dry and start_next(q, worker .. '.' .. number + #reply - 2)
  if parcel then
    reply[#reply + 1] = parcel
  elseif not q.is_dry and budget > 0 then
    q.is_dry, dry = true, dry + 1
  end
  at = parcel and strict and at or at % #queues + 1
end

local again = (is_behind or budget <= 0) and now or nil
for _, q in ipairs(queues) do
  local queue = q.state
  local timer = earlier(earlier(queue.next_due, queue.next_timer), q.retry_at)
  again = earlier(again, timer)
  -- A worker that is now full hands what is left, and the timers, to an idle one.
  q.wakes = not queue.paused and (not q.is_dry and queue.queued > queue.held or #reply - 2 == free and timer)
end
for _, q in pairs(open_queues) do
  if not q.is_asked then
    place_all(q)
  end
  advance_clock(q)
  forget_debtors(q, 4)
end
if save_batches() then
  again = now
end
for _, q in pairs(open_queues) do
  if q.has_reports or q.is_asked and q.state.has_new_reports then
    reply[2] = 1
  end
  if q.is_asked then
    q.state.has_new_reports = nil
  end
end
save_resources()
save_all()

reply[1] = again and max(0, again - now) or -1
return reply
