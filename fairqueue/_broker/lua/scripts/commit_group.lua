-- Accepts a group whose tasks are all uploaded.
-- Arguments
--   sender, number, sent_at, then_of   as for `enqueue`
--   id, total                          the group, and how many tasks it must have
--   run                                '', or a fan-out's JSON: id, width, barrier, deadline, callback
-- Returns 'done', 'more' if `step_group` has more to do, or 'gone' if the group expired or lost tasks.
local keys = require('call.keys')
local senders = require('records.sender')
local commit = require('life.commit')
local groups = require('life.groups')
local runs = require('life.runs')

local call = redis.call

local function create_run(ctx, group, options)
  local state = group.state
  state.run = options.id
  runs.create(ctx, options.id, {
    total = state.total, width = options.width, barrier = options.barrier, queue = state.queue,
    deadline = options.deadline and options.deadline + state.skew, group = group.id,
  })
  if options.callback then
    call('SET', keys.run(ctx, options.id, 'then'), options.callback)
  end
end

return function(ctx, args)
  local sender, number, then_of, id, total = args[1], tonumber(args[2]), args[4], args[5], tonumber(args[6])
  if senders.is_repeat(ctx, sender, number) then
    return 'more'
  end
  local group = groups.load(ctx, id)
  if not groups.keep_open(ctx, group) or call('LLEN', keys.group(ctx, id, 'tasks')) ~= 2 * total then
    return 'gone'
  end
  local state = group.state
  senders.note(ctx, sender, number)
  if then_of ~= '' and call('DEL', keys.run(ctx, then_of, 'then')) == 0 then
    state.phase = 'aborted'
  else
    state.phase, state.total, state.left, state.skew = 'committed', total, total, ctx.now - args[3]
    if args[7] ~= '' then
      create_run(ctx, group, cjson.decode(args[7]))
    end
  end
  return commit.save_all(ctx) and 'more' or 'done'
end
