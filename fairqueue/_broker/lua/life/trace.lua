-- What `fairqueue record` hears while it listens: a line for each task that ran or expired.
--   queue tenant name due deadline cost microseconds_run member
-- The time is '-' if it never ran, and the member is '' if it has none.
-- An ACL may forbid Pub/Sub, which must not stop any work.
local keys = require('call.keys')
local util = require('call.util')

local call = redis.call

local trace = {}

function trace.look_for_listener(ctx)
  local born = call('HGET', ctx.keys.meta, 'born')
  if not born then
    call('HSET', ctx.keys.meta, 'born', util.int(ctx.now_us))
    return
  end
  local channel = keys.trace(ctx, born)
  local is_allowed, listeners = pcall(call, 'PUBSUB', 'NUMSUB', channel)
  if is_allowed and listeners[2] > 0 then
    call('HSET', ctx.keys.meta, 'trace', channel)
  elseif ctx.trace_channel then
    call('HDEL', ctx.keys.meta, 'trace')
  end
end

function trace.record(ctx, task, took_us)
  local line = string.format('%s %s %s %d %d %.14g %s %s', task.queue, task.tenant, task.name, task.due,
    task.deadline, task.cost, took_us and util.int(took_us) or '-', task.member or '')
  pcall(call, 'PUBLISH', ctx.trace_channel, line)
end

return trace
