-- A call's hold on a copy, from its start to what its end tells the copy.
local keys = require('call.keys')
local util = require('call.util')
local breaker = require('resources.breaker')
local pace = require('resources.pace')
local pushback = require('resources.pushback')
local resources = require('resources.resource')

local call = redis.call

local MOST_SAMPLES = 1000

local holding = {}

function holding.acquire(ctx, r, holder, tenant, tokens, lasts)
  pace.spend(ctx, resources.touch(ctx, r), tokens)
  resources.hold(ctx, r, holder, lasts)
  if r.rules.slow then
    call('ZADD', keys.resource(ctx, r.name, 'started'), util.int(ctx.now), holder)
  end
  if r.rules.breaker then
    breaker.note_start(ctx, r, tenant)
  end
end

function holding.add_sample(ctx, r, outcome, latency_us, in_flight)
  local key = keys.resource(ctx, r.name, 'samples')
  local sample = string.format('%s %d %d %d', outcome, latency_us, in_flight, ctx.now)
  if call('RPUSH', key, sample) > MOST_SAMPLES then
    call('LPOP', key)
  end
end

-- An ending's detail is a pushback's pause, and then any of: ' !resource' for the only one that pushed
-- back, and ' -resource' for each whose breaker does not count the error.
local function read_detail(r, detail)
  local resource, words = r.keyed_of or r.name, detail .. ' '
  local named = string.match(words, ' !(%S+)')
  local is_spared = string.find(words, ' -' .. resource .. ' ', 1, true)
  return tonumber(string.match(words, '^%d+')) or 0, named and named ~= resource, is_spared
end

-- `ended` has outcome, tenant, started, took_us, in_flight and detail. A lapse needs only the first.
function holding.release(ctx, r, holder, ended)
  local outcome = ended.outcome
  r.in_use = resources.touch(ctx, r).in_use - call('ZREM', r.holders, holder)
  local was_counted_slow = r.rules.slow and call('ZREM', keys.resource(ctx, r.name, 'started'), holder) == 0
  local dropped = outcome == 'timed_out' or outcome == 'pushback'
  local failed = dropped or outcome == 'failed' or outcome == 'retried'
  local pause, is_for_another, is_spared
  if failed then
    pause, is_for_another, is_spared = read_detail(r, ended.detail)
  end
  if is_for_another or not (failed or outcome == 'succeeded') then
    return
  elseif outcome == 'pushback' then
    pushback.observe(ctx, r, ended.tenant, pause, ended.started)
  elseif not failed then
    pushback.note_success(ctx, r, ended.tenant, ended.started)
  end
  if r.rules.breaker and not is_spared then
    breaker.observe(ctx, r, ended.tenant, failed, ended.started)
  end
  if r.rules.adaptive and not was_counted_slow then
    local kind = 'success'
    if failed then
      kind = dropped and 'dropped' or 'ignored'
    end
    holding.add_sample(ctx, r, kind, ended.took_us, ended.in_flight)
  end
end

return holding
