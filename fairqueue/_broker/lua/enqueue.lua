-- Admits work whole or not at all, charges for it, and stores it.
-- Arguments
--   sender, seq   a sender's publishes are numbered, so a repeat of the last does nothing
--   mode          'task' or 'whole' for new work, 'started' for work that is never refused
--   counts        '1' if a refusal is to be counted
--   sent_at       the producer's clock
--   batch         '' or, for arrivals that were staged, JSON: id, total, and a fan-out's options
--   run           '' or the fan-out whose `then` this is, which is sent only once
--   n, then n claims of: queue, tenant, tasks, bytes, cost, importance
--   the arrivals, unless they were staged
-- Returns 1 when done, 2 if `advance` has more of the batch to let in, 0 if the staged arrivals
-- have expired, or a refusal.
--@include admission
--@include batches

local sender, seq, mode, counts = P .. 'sender:' .. take(), take_number(), take(), take() == '1'
local skew, staged, run = now - take_number(), take(), take()
if (tonumber(call('GET', sender)) or 0) >= seq then
  return staged == '' and 1 or 2
elseif run ~= '' and call('DEL', batch_key(run) .. ':then') == 0 then
  return 1
end
staged = staged ~= '' and decode(staged)
local staged_key = staged and batch_key(staged.id) .. ':arrivals'
if staged and call('LLEN', staged_key) ~= staged.total then
  return 0
end

local claims = {}
for i = 1, take_number() do
  local q = load_queue(take())
  claims[i] = { t = load_tenant(q, take()), tasks = take_number(), bytes = take_number(),
    cost = take_number(), importance = take_number() }
end
local bills = bills_for(claims)

if mode == 'started' then
  write_even_if_full()
else
  local refused = find_refusal(claims, bills, mode == 'whole')
  if refused then
    refused = find_lasting_refusal(claims, bills, mode == 'whole') or refused
    write_even_if_full()
    if counts then
      count_refusals(load_queue(refused[2]), refused[3], refused[1], 1)
    end
    save_all()
    return refused
  end
end

-- On a full Redis this first write fails, and nothing has happened.
call('SET', sender, int(seq), 'PX', 300000)
pay(bills)
for _, claim in ipairs(claims) do
  local queue = claim.t.q.state
  count(claim.t.q, 'accepted', claim.tasks)
  queue.producer_policy, queue.produced_at = rules.policy, now
  if staged then
    adjust(claim.t, 'scheduled', claim.tasks)
    adjust(claim.t, 'bytes', claim.bytes)
  end
end

if staged then
  call('PERSIST', staged_key)
  if staged.callback then
    call('SET', batch_key(staged.id) .. ':then', staged.callback)
  end
  open_batches[staged.id] = { id = staged.id, key = batch_key(staged.id), state = {
    total = staged.total, left = staged.total, skew = skew, queue = staged.queue,
    width = staged.width, barrier = staged.barrier, active = 0, running = 0, settled = 0,
    deadline = staged.deadline and staged.deadline + skew,
  } }
else
  for arrival in take do
    local t, lane, task = open_arrival(arrival, skew)
    task.deferred = is_deferring(t.id)
    accept(t, lane, task)
  end
end

local unfinished = save_batches()
save_all()
return staged and unfinished and 2 or 1
