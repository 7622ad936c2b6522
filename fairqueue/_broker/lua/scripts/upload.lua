-- Adds tasks to a group that has reserved room for them.
-- Arguments: the group's id; how many it has already, so that a repeat adds nothing; then any number of:
-- a task's request, its overflow.
-- Returns 'ok', or 'gone' if the group has expired.
local keys = require('call.keys')
local commit = require('life.commit')
local groups = require('life.groups')

return function(ctx, args)
  local key = keys.group(ctx, args[1], 'tasks')
  if not groups.keep_open(ctx, groups.load(ctx, args[1])) then
    return 'gone'
  elseif redis.call('LLEN', key) == 2 * args[2] then
    redis.call('RPUSH', key, unpack(args, 3))
    commit.save_all(ctx)
  end
  return 'ok'
end
