-- What the end of a call tells its resource: a pushback, the breaker's tally, a latency sample.
local keys = require('call.keys')
local breaker = require('resources.breaker')
local resources = require('resources.resource')

local call, min, max = redis.call, math.min, math.max

local MOST_SAMPLES = 1000

local releases = {}

function releases.add_sample(ctx, r, outcome, latency_us, in_flight)
  local key = keys.resource(ctx, r.name, 'samples')
  local sample = string.format('%s %d %d %d', outcome, latency_us, in_flight, ctx.now)
  if call('RPUSH', key, sample) > MOST_SAMPLES then
    call('LPOP', key)
  end
end

local function push_back(ctx, r, pause, started)
  local state, now = r.state, ctx.now
  state.pushed_until = max(state.pushed_until or 0, now + pause)
  -- Calls that were in flight together meet one overload, and halve the rate once.
  if r.rules.per_second and started >= (state.pushed_at or 0) then
    state.tokens, state.tokens_at, state.pushed_at = min(1, resources.tokens_of(ctx, r)), now, now
    state.per_second = max(r.rules.per_second / 100, resources.per_second(r) / 2)
  end
end

-- `ended` has outcome, started, took_us, in_flight and, for a pushback, pause.
function releases.release(ctx, r, holder, ended)
  local state, outcome = r.state, ended.outcome
  r.in_use = r.in_use - call('ZREM', r.holders, holder)
  local was_counted_slow = r.rules.slow and call('ZREM', keys.resource(ctx, r.name, 'started'), holder) == 0
  local dropped = outcome == 'timed_out' or outcome == 'pushback'
  local failed = dropped or outcome == 'failed' or outcome == 'retried'
  if outcome == 'pushback' then
    push_back(ctx, r, ended.pause or 0, ended.started)
  elseif outcome == 'succeeded' and state.per_second then
    local raised = state.per_second + min(0.5, (r.rules.per_second or 0) / 40)
    state.per_second = raised < (r.rules.per_second or 0) and raised or nil
  end
  if not (failed or outcome == 'succeeded') then
    return
  end
  if r.rules.breaker then
    breaker.observe(ctx, state, r.rules.breaker, failed, ended.started, resources.limit_of(r))
  end
  if r.rules.adaptive and not was_counted_slow then
    local kind = 'success'
    if failed then
      kind = dropped and 'dropped' or 'ignored'
    end
    releases.add_sample(ctx, r, kind, ended.took_us, ended.in_flight)
  end
end

return releases
