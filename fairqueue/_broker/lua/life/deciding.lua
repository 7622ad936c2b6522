-- The moment at which a group is accepted.
--
-- On a Cluster, a group over several shards has a part on each, under one id (`spread.py`). One part leads,
-- and its commit is the one decision. The others, its followers, are `sealed` before that: they have all
-- that they need to be accepted, and no longer give up by themselves. The lead's commit posts a letter for
-- each, which stays until that follower has been accepted. So a follower is to be given up exactly when
-- the lead has neither that letter nor a part that may yet commit.
local keys = require('call.keys')
local mail = require('records.mail')
local groups = require('life.groups')
local runs = require('life.runs')

local call = redis.call

-- The producer itself tells the followers, unless it has died.
local PRODUCERS_TURN_MS = 2000

local deciding = {}

-- Whether its producer may go on with it, and all of its tasks are there.
function deciding.is_ready(ctx, group, total)
  return groups.keep_open(ctx, group) and call('LLEN', keys.group(ctx, group.id, 'tasks')) == 2 * total
end

-- `options` are a fan-out's, or nil: id, width, barrier, deadline, callback, part.
function deciding.accept(ctx, group, total, skew, options)
  local state = group.state
  state.phase, state.total, state.left, state.skew = 'committed', total, total, skew
  if options then
    state.run = options.id
    runs.create(ctx, options.id, {
      total = total, width = options.width, barrier = options.barrier, queue = state.queue,
      deadline = options.deadline and options.deadline + skew, group = group.id, part = options.part,
    })
    if options.callback then
      call('SET', keys.run(ctx, options.id, 'then'), options.callback)
    end
  end
end

function deciding.seal(group, lead, total, skew, options)
  group.state.phase, group.state.seal = 'sealed', { lead = lead, total = total, skew = skew, run = options }
end

function deciding.accept_if_sealed(ctx, group)
  local seal = group and group.state.phase == 'sealed' and group.state.seal
  if seal then
    group.state.seal = nil
    deciding.accept(ctx, group, seal.total, seal.skew, seal.run)
  end
end

function deciding.letter(id, follower)
  return 'group-accept ' .. id .. ' ' .. follower
end

function deciding.tell(ctx, id, follower)
  mail.post(ctx, deciding.letter(id, follower), nil, PRODUCERS_TURN_MS)
end

return deciding
