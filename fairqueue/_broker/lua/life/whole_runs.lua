-- A fan-out over several shards of a Cluster. Each has a part: a run of its own items, under the same id
-- (`life/runs.lua`). The lead's shard also has the whole, which keeps the width.
--
-- A part's `news` says how many of its items have ended, and the whole's `answer` how many it may have let
-- in. Both are totals that only grow, so a letter does no harm twice, late or out of order. What a
-- failover has undone is said again at a part's `check` (`spread_runs.py`).
--
-- The whole's state is JSON:
--   total, width, barrier, queue, group   as in a run
--   allowed            how many items may have been let in: the first of the key `order`, which has one
--                      byte for each item, the number of its shard
--   parts              by shard: `allowed`, `ended` and `done`
--   cancelled, done
--   closed             it is done and its `then` is sent, so the parts may expire
local keys = require('call.keys')
local util = require('call.util')
local mail = require('records.mail')
local runs = require('life.runs')

local call, min = redis.call, math.min

local MOST_AT_ONCE = 5000
-- Whoever brought the news carries the answers, unless it has died.
local CARRIERS_TURN_MS = 2000

local whole_runs = {}

-- `first` has `total`, `allowed` and `parts` as they are at the start.
function whole_runs.create(ctx, group, options, first, order)
  first.width, first.barrier, first.queue, first.group =
    options.width, options.barrier, group.state.queue, group.id
  call('SET', keys.run(ctx, options.id, 'whole'), cjson.encode(first))
  call('SET', keys.run(ctx, options.id, 'order'), order)
end

-- Marks the parts that may let in more. Returns true if it has left some items to another call.
local function allow_more(ctx, id, whole, marked)
  local ended = 0
  for _, part in pairs(whole.parts) do
    ended = ended + part.ended
  end
  local due = min(whole.total, ended + whole.width - (whole.barrier and ended % whole.width or 0))
  local up_to = min(due, whole.allowed + MOST_AT_ONCE)
  if up_to > whole.allowed then
    local order = call('GETRANGE', keys.run(ctx, id, 'order'), util.int(whole.allowed), util.int(up_to - 1))
    for at = 1, #order do
      local shard = util.int(string.byte(order, at))
      whole.parts[shard].allowed, marked[shard] = whole.parts[shard].allowed + 1, true
    end
    whole.allowed = up_to
    whole.cancelled = whole.cancelled or order == '' or nil -- Redis has evicted it.
  end
  return up_to < due
end

local function finish_if_over(ctx, id, whole)
  for _, part in pairs(whole.parts) do
    if not part.done then
      return
    end
  end
  if not whole.done then
    whole.done = true
    runs.announce_end(ctx, id, whole.queue)
  end
  whole.closed = call('EXISTS', keys.run(ctx, id, 'then')) == 0
end

local function answer(ctx, id, whole, shard)
  local text = string.format('run-answer %s %s %s %d %d %d', id, whole.group, shard,
    whole.parts[shard].allowed, whole.cancelled and 1 or 0, whole.closed and 1 or 0)
  mail.post(ctx, text, nil, CARRIERS_TURN_MS)
  return text
end

-- Returns the answers that it has posted, after their stamp, as `records/mail.lua` lends letters.
function whole_runs.hear(ctx, id, shard, news)
  local key, lent = keys.run(ctx, id, 'whole'), { util.int(ctx.now_us + CARRIERS_TURN_MS * 1000) }
  local stored = call('GET', key)
  if not stored then
    local lost = { group = '-', parts = { [shard] = { allowed = 0 } }, cancelled = true, closed = true }
    return { lent[1], answer(ctx, id, lost, shard) }
  end
  local whole, marked = cjson.decode(stored), {}
  if whole.closed then
    return lent
  end
  local part, was_cancelled = whole.parts[shard], whole.cancelled
  part.ended, part.done = math.max(part.ended, news.ended), part.done or news.done
  whole.cancelled = whole.cancelled or news.cancelled
  if not whole.cancelled and allow_more(ctx, id, whole, marked) then
    runs.post_news(ctx, id, ctx.keys.shard, '0 0 0', whole.queue)
  end
  finish_if_over(ctx, id, whole)
  for number in pairs(whole.parts) do
    if marked[number] or whole.closed or whole.cancelled and not was_cancelled then
      lent[#lent + 1] = answer(ctx, id, whole, number)
    end
  end
  call('SET', key, cjson.encode(whole))
  if whole.closed then
    runs.let_expire(ctx, id, { 'whole', 'order', 'done' })
  end
  return lent
end

return whole_runs
