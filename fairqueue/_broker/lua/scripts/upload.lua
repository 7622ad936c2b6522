-- Adds tasks to a group that has reserved room for them.
-- Arguments: the group's id; how many it has already, so that a repeat adds nothing; '1' if its tasks
-- may be refused; then any number of: a task's request, its overflow.
-- Returns 'ok', 'gone' if the group has expired, or the refusal of a task that asks for too many tokens.
local keys = require('call.keys')
local tasks = require('records.task')
local admission = require('limits.admission')
local refusals = require('limits.refusals')
local commit = require('life.commit')
local groups = require('life.groups')

return function(ctx, args)
  local key = keys.group(ctx, args[1], 'tasks')
  if not groups.keep_open(ctx, groups.load(ctx, args[1])) then
    return 'gone'
  elseif redis.call('LLEN', key) == 2 * args[2] then
    for at = 4, args[3] == '1' and #args or 0, 2 do
      local excess = admission.find_excess_of_tokens(ctx, tasks.from_request(ctx, args[at], args[at + 1], 0))
      if excess then
        return refusals.reply(ctx, excess)
      end
    end
    redis.call('RPUSH', key, unpack(args, 4))
    commit.save_all(ctx)
  end
  return 'ok'
end
