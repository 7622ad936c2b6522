-- Changes one shard's part of a group over several, as `life/deciding.lua` explains it.
-- Arguments: the group's id, and one of
--   'keep'                               its producer is still at work on other parts
--   'seal', lead, total, sent_at, run    the last three as for `commit_group`
--   'accept', 'abort'                    what the lead has decided
-- Returns 'done', 'more' if `step_group` has more to do, or 'gone' if it is too late to seal.
local commit = require('life.commit')
local deciding = require('life.deciding')
local groups = require('life.groups')

return function(ctx, args)
  local group, change = groups.load(ctx, args[1]), args[2]
  if change == 'keep' then
    groups.keep_open(ctx, group)
  elseif change == 'seal' and not (group and group.state.phase == 'sealed') then
    local total = tonumber(args[4])
    if not deciding.is_ready(ctx, group, total) then
      return 'gone'
    end
    deciding.seal(group, args[3], total, ctx.now - args[5], args[6] ~= '' and cjson.decode(args[6]) or nil)
  elseif change == 'accept' then
    deciding.accept_if_sealed(ctx, group)
  elseif change == 'abort' and group and groups.is_undecided(group.state) then
    group.state.phase = 'aborted'
  end
  return commit.save_all(ctx) and 'more' or 'done'
end
