-- Has the sweeps judge every tenant of these queues by the caller's policy, unless another worker has
-- asked for that with the same reason.
-- Arguments: the reason, which is '' for the policy itself; the queues.
local capacity = require('records.capacity')
local queues = require('records.queue')
local commit = require('life.commit')
local copies = require('upkeep.copies')
local passes = require('upkeep.passes')

return function(ctx, args)
  local reason = args[1] == '' and ctx.rules.policy or args[1]
  copies.note_policy(ctx)
  for at = 2, #args do
    local q = queues.load(ctx, args[at])
    if q.extra.kept_by and not q.rules.kept then
      q.extra.kept_by = nil
      capacity.remove(q)
    end
    if q.is_busy and q.rechecked_for ~= reason then
      q.rechecked_for = reason
      passes.begin(ctx, q)
    end
  end
  commit.save_all(ctx)
end
