-- The stored form of a task.
--   entry   due seq deadline cost tries flags item id name payload
--   parcel  queue tenant lane entry
-- A lane is a priority digit and a gate: '' or the resources that the task needs, joined by '+'.
-- `flags` adds 1 if its rate is charged at its start, and 2 if a worker has had it before.
-- `deadline` is 0 for none. `item` is '-', or 'run/index' for an item of a fan-out.
--@include base

local function parse_entry(entry)
  local due, seq, deadline, cost, tries, flags, item, rest, id, name =
    match(entry, '^(%d+) (%d+) (%d+) (%S+) (%d+) (%d) (%S+) ()(%S+) (%S+) ')
  return due and {
    due = tonumber(due), seq = tonumber(seq), deadline = tonumber(deadline),
    cost = tonumber(cost), tries = tonumber(tries), deferred = flags == '1' or flags == '3',
    redelivered = flags == '2' or flags == '3',
    item = item ~= '-' and item, id = id, name = name, entry = entry, rest = rest,
  }
end

-- Rebuilds `task.entry` after a change to any field before `id`.
local function repack(task)
  local head = format('%d %d %d %.14g %d %d %s ', task.due, task.seq, task.deadline, task.cost,
    task.tries, (task.deferred and 1 or 0) + (task.redelivered and 2 or 0), task.item or '-')
  task.entry, task.rest = head .. sub(task.entry, task.rest), #head + 1
end

local function parcel_of(t, lane, task)
  return t.q.name .. ' ' .. t.id .. ' ' .. lane .. ' ' .. task.entry
end

local function open_parcel(parcel)
  local queue, tenant, lane, at = match(parcel, '^(%S+) (%S+) (%S+) ()')
  return queue, tenant, lane, parse_entry(sub(parcel, at))
end

local function spend_on(entry)
  budget = budget - 1 - #entry / 4096
end
