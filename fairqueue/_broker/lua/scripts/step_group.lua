-- Moves a group on. Arguments: its id; 'abort' to give it up unless it is committed, or ''.
-- Returns 'more' if it has more to do now, else 'done'.
local commit = require('life.commit')
local groups = require('life.groups')

return function(ctx, args)
  local group = groups.load(ctx, args[1])
  if group and args[2] == 'abort' and group.state.phase == 'reserving' then
    group.state.phase = 'aborted'
  end
  return commit.save_all(ctx) and 'more' or 'done'
end
