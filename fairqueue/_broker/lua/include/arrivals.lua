-- Accepted tasks on their way into lanes, and tasks that end without running.
--   arrival  queue tenant lane eta deadline inherited cost item id name payload
-- `eta` and `deadline` are on the producer's clock, and `inherited` on that of Redis; 0 is none.
--@include lanes
--@include recording

-- A worker takes it from the list, tells the result backend, and follows the canvas.
local function report(q, kind, text)
  if call('RPUSH', q.key .. ':reports', kind .. ' ' .. text) == 1 then
    call('SADD', P .. 'reporting', q.name)
  end
  -- The next fetch from the queue tells its worker, and clears the mark.
  q.has_reports, q.state.has_new_reports, q.wakes = true, true, true
end

local function open_arrival(arrival, skew)
  local queue, tenant, lane, eta, deadline, inherited, cost, item, rest, id =
    match(arrival, '^(%S+) (%S+) (%S+) (%d+) (%d+) (%d+) (%S+) (%S+) ()(%S+) ')
  local task = {
    due = eta == '0' and now or max(now, eta + skew), cost = tonumber(cost), tries = 0,
    deadline = earlier(deadline ~= '0' and max(1, deadline + skew) or nil,
      inherited ~= '0' and tonumber(inherited) or nil) or 0,
    item = item ~= '-' and item, id = id, entry = arrival, rest = rest, seq = 0,
  }
  spend_on(arrival)
  return load_tenant(load_queue(queue), tenant), lane, task
end

local function is_deferring(tenant)
  local settings = settings_of(tenant)
  return settings.on_limit == 'defer' and (settings.rate or settings.quota) and not rules.dry_run
end

-- True, once, if the task was revoked. A revoke does not reach a much later task with the same id.
local function take_revoke(task)
  local reaches = meta[3] and call('ZSCORE', P .. 'revoked', task.id)
  return reaches and call('ZREM', P .. 'revoked', task.id) == 1 and task.due <= tonumber(reaches)
end

local function write_off(t, lane, task, outcome)
  if meta[4] and outcome == 'expired' then
    record(t, task)
  end
  count(t.q, outcome)
  report(t.q, outcome, parcel_of(t, lane, task))
end

-- Stores the task, unless it would be past its deadline when it falls due.
local function arrive(t, lane, task)
  if task.deadline > 0 and task.deadline < task.due then
    repack(task)
    write_off(t, lane, task, 'expired')
    return false
  end
  store(t, lane, task)
  return true
end
