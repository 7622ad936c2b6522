-- A queue's recent history, as two lists of samples with the newest first.
-- A sample is text: at, queued, running, the oldest age, and the totals accepted, finished, refused, expired.
-- `history` has one every 5 s for an hour. `long-history` has one every 2 minutes for a day, whose queued
-- tasks and age are the most since the last.
local keys = require('call.keys')
local util = require('call.util')

local call, max = redis.call, math.max

local EVERY_MS, LONG_EVERY_MS, KEPT = 5000, 120000, 720
local FORMAT = '%d %d %d %d %d %d %d %d'

local history = {}

local function is_due(ctx, key, every_ms)
  local last = tonumber(string.match(call('LINDEX', key, '0') or '0', '^%d+'))
  return math.floor(last / every_ms) ~= math.floor(ctx.now / every_ms)
end

local function age_of(ctx, q)
  local since = util.earlier(util.first_score(keys.of_queue(q.key, 'oldest')),
    util.first_score(keys.of_queue(q.key, 'own-oldest')))
  return since > 0 and not q.is_paused and max(0, ctx.now - since) or 0
end

local function totals_of(q)
  local counts = call('HGETALL', keys.of_queue(q.key, 'counts'))
  local totals = { finished = q.succeeded, refused = 0, expired = 0 }
  local function add(counter, count)
    local kind = string.match(counter, '^[^:]*')
    totals[kind] = totals[kind] and totals[kind] + count
  end
  for at = 1, #counts, 2 do
    add(counts[at], counts[at + 1])
  end
  for counter, unwritten in pairs(q.counts or {}) do
    add(counter, unwritten)
  end
  return totals
end

local function push(ctx, key, q, queued, age, totals)
  call('LPUSH', key, string.format(FORMAT, ctx.now, queued, q.running, age, q.accepted, totals.finished,
    totals.refused, totals.expired))
  call('LTRIM', key, 0, KEPT - 1)
end

-- Adds a sample if one is due.
function history.sample(ctx, q)
  local key, long_key = keys.of_queue(q.key, 'history'), keys.of_queue(q.key, 'long-history')
  if not (q.stored and is_due(ctx, key, EVERY_MS)) then
    return
  end
  local queued, age, totals = q.queued, age_of(ctx, q), totals_of(q)
  push(ctx, key, q, queued, age, totals)
  if is_due(ctx, long_key, LONG_EVERY_MS) then
    for _, sample in ipairs(call('LRANGE', key, 0, LONG_EVERY_MS / EVERY_MS)) do
      local at, then_queued, then_age = string.match(sample, '^(%d+) (%d+) %d+ (%d+)')
      if math.abs(ctx.now - at) <= LONG_EVERY_MS then
        queued, age = max(queued, tonumber(then_queued)), max(age, tonumber(then_age))
      end
    end
    push(ctx, long_key, q, queued, age, totals)
  end
  ctx.budget = ctx.budget - 3
end

return history
