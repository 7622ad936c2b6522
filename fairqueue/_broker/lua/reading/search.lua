-- What the scripts that list tasks share. Their first arguments are:
--   queue, tenant, state, name   what is wanted, or '' for any
--   most                         how many tasks to give
--   place                        where to go on from, or '' at first
-- They return {now, the place to go on from or '' at the end, and for each task: its state, its ref, its
-- record without the payload, when it is due, and the place after it}.
local tasks = require('records.task')

local call = redis.call

local FIELDS_A_TASK = 5

local search = {}

function search.begin(ctx, args)
  local function wanted(at)
    return args[at] ~= '' and args[at]
  end
  return {
    queue = wanted(1), tenant = wanted(2), state = wanted(3), name = wanted(4), most = tonumber(args[5]),
    place = args[6], reply = { ctx.now, '' },
  }
end

function search.is_done(ctx, s)
  return ctx.budget <= 0 or #s.reply - 2 >= s.most * FIELDS_A_TASK
end

-- `of` is a task or a lease. A lease has no name.
function search.wants(s, of)
  return (s.queue or of.queue) == of.queue and (s.tenant or of.tenant) == of.tenant
    and (not of.name or (s.name or of.name) == of.name)
end

function search.add_record(s, state, ref, record, due, place)
  local reply, last = s.reply, #s.reply
  reply[last + 1], reply[last + 2], reply[last + 3] = state, ref, record
  reply[last + 4], reply[last + 5] = due, place
end

-- Adds the task if it is wanted. `due` is optional.
function search.add(ctx, s, state, task, place, due)
  ctx.budget = ctx.budget - #task.tail / 2048
  if search.wants(s, task) and (s.state or state) == state then
    search.add_record(s, state, task.ref, tasks.pack_without_payload(task), due or task.due, place)
  end
end

-- `place` is nil at the end.
function search.finish(s, place)
  s.reply[2] = place or ''
  return s.reply
end

-- How many of a sorted set's members go before a place, 'score member', and whether that one is still there.
function search.count_before(key, place)
  local score, member = string.match(place, '^(%S+) (.*)$')
  if tonumber(call('ZSCORE', key, member) or '') == tonumber(score) then
    return call('ZRANK', key, member), true
  end
  local low, high = call('ZCOUNT', key, '-inf', '(' .. score), call('ZCOUNT', key, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if call('ZRANGE', key, middle, middle)[1] < member then
      low = middle + 1
    else
      high = middle
    end
  end
  return low, false
end

return search
