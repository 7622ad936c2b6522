-- What `fairqueue record` hears: a line for each task that ran or expired, while it listens.
--   line  queue tenant name due deadline cost microseconds_run   (the last is '-' if it never ran)
--@include entries

-- Channels are shared by all of a server's databases, so this one's has a name of its own.
-- An ACL may forbid Pub/Sub, which must not stop any work.
local function look_for_recorder()
  local born = call('HGET', META, 'born')
  if not born then
    call('HSET', META, 'born', int(now_us))
    return
  end
  local channel = P .. 'trace:' .. born
  local is_heard, listeners = pcall(call, 'PUBSUB', 'NUMSUB', channel)
  if is_heard and listeners[2] > 0 then
    call('HSET', META, 'trace', channel)
  elseif meta[4] then
    call('HDEL', META, 'trace')
  end
end

local function record(t, task, took_us)
  pcall(call, 'PUBLISH', meta[4], format('%s %s %s %d %d %.14g %s', t.q.name, t.id,
    task.name or parse_entry(task.entry).name, task.due, task.deadline, task.cost,
    took_us and int(took_us) or '-'))
end
