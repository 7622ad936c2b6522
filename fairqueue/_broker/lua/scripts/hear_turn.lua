-- Gives a strand a copy's news (`resources/visitors.lua`). Arguments: the copy; the strand; the news.
-- Returns 1, or 0 if the strand has an offer that it cannot use.
local asking = require('flow.asking')
local strands = require('flow.strands')
local commit = require('life.commit')

return function(ctx, args)
  local s = strands.load_by_id(ctx, args[2])
  local is_used = asking.hear(ctx, s, args[1], args[3])
  s.t.q.wakes = s.t.q.wakes or is_used and not s.state.at
  commit.save_all(ctx)
  return is_used and 1 or 0
end
