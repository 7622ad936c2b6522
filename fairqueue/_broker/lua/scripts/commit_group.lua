-- Accepts a group whose tasks are all uploaded.
-- Arguments
--   sender, number, sent_at, then_of   as for `enqueue`
--   id, total                          the group, and how many tasks it must have
--   run                                '', or a fan-out's JSON, as `life/deciding.lua` takes it
-- and for the lead of a group over several shards
--   followers                          their numbers, joined by spaces
--   whole, order                       a fan-out's, as `life/whole_runs.lua` takes them
-- Returns 'done', 'more' if `step_group` has more to do, or 'gone' if the group expired or lost tasks.
local keys = require('call.keys')
local senders = require('records.sender')
local commit = require('life.commit')
local deciding = require('life.deciding')
local groups = require('life.groups')
local whole_runs = require('life.whole_runs')

return function(ctx, args)
  local sender, number, then_of, id, total = args[1], tonumber(args[2]), args[4], args[5], tonumber(args[6])
  if senders.is_repeat(ctx, sender, number) then
    return 'more'
  end
  local group = groups.load(ctx, id)
  if not deciding.is_ready(ctx, group, total) then
    return 'gone'
  end
  local options = args[7] ~= '' and cjson.decode(args[7]) or nil
  senders.note(ctx, sender, number)
  if then_of ~= '' and redis.call('DEL', keys.run(ctx, then_of, 'then')) == 0 then
    group.state.phase = 'aborted'
  else
    deciding.accept(ctx, group, total, ctx.now - args[3], options)
    for follower in string.gmatch(args[8] or '', '%d+') do
      deciding.tell(ctx, id, follower)
    end
    if args[9] then
      whole_runs.create(ctx, group, options, cjson.decode(args[9]), args[10])
    end
  end
  return commit.save_all(ctx) and 'more' or 'done'
end
