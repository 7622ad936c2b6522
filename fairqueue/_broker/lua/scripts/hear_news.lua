-- Tells a fan-out over several shards how one of its parts stands (`life/whole_runs.lua`).
-- Arguments: the run's id; the part's shard; how many of its items have ended; '1' if it is done; '1' if
-- it is cancelled.
-- Returns the answers to carry, as `records/mail.lua` lends letters.
local commit = require('life.commit')
local whole_runs = require('life.whole_runs')

return function(ctx, args)
  local news = { ended = tonumber(args[3]), done = args[4] == '1', cancelled = args[5] == '1' }
  local lent = whole_runs.hear(ctx, args[1], args[2], news)
  commit.save_all(ctx)
  return lent
end
