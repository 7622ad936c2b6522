-- What the lead of a group over several shards has decided, as `life/deciding.lua` explains it.
-- Arguments: the group's id; one of the following; then any number of followers.
--   'ask'
--   'give_up'   abort it, unless it is committed
--   'told'      these followers have been accepted
-- Returns for each follower 'accept', 'abort' (which one that has been accepted ignores), or '' to wait.
local mail = require('records.mail')
local commit = require('life.commit')
local deciding = require('life.deciding')
local groups = require('life.groups')

return function(ctx, args)
  local group, request, answers = groups.load(ctx, args[1]), args[2], {}
  if request == 'give_up' and group and groups.is_undecided(group.state) then
    group.state.phase = 'aborted'
  end
  commit.save_all(ctx) -- It aborts a group whose producer has fallen silent.
  local otherwise = group and groups.is_undecided(group.state) and '' or 'abort'
  for at = 3, #args do
    local letter = deciding.letter(args[1], args[at])
    if request == 'told' then
      mail.withdraw(ctx, letter)
    end
    answers[at - 2] = mail.has(ctx, letter) and 'accept' or otherwise
  end
  return answers
end
