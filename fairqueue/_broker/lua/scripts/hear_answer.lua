-- Tells a part of a fan-out over several shards what the whole allows (`life/whole_runs.lua`).
-- Arguments: the run's id; its group's; the lead's shard; how many items the part may have let in; '1' if
-- the run is cancelled; '1' if it is closed; and 'check' if a failover may have lost the part's news.
local commit = require('life.commit')
local deciding = require('life.deciding')
local groups = require('life.groups')
local runs = require('life.runs')

return function(ctx, args)
  local id, is_closed = args[1], args[6] == '1'
  -- It may overtake the letter which says that the group is accepted.
  deciding.accept_if_sealed(ctx, groups.load(ctx, args[2]))
  local run = runs.load(ctx, id)
  local part = run and run.state.part
  if part then
    part.allowed, part.closed = math.max(part.allowed, tonumber(args[4])), part.closed or is_closed
    run.state.cancelled = run.state.cancelled or args[5] == '1' or nil
    run.is_checked, run.repeats_news = args[7], args[7] and not is_closed
  elseif not is_closed then
    runs.post_news(ctx, id, args[3], '0 1 1') -- Redis has lost the part, so the rest must not wait for it.
  end
  commit.save_all(ctx)
end
