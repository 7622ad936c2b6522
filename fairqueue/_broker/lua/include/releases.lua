-- What the end of a call tells its resource: a pushback, the breaker's tally, a latency sample.
--@include resources

local MAX_SAMPLES = 1000

local function add_sample(r, outcome, latency_us, in_flight)
  local sample = format('%s %d %d %d', outcome, latency_us, in_flight, now)
  if call('RPUSH', r.key .. ':samples', sample) > MAX_SAMPLES then
    call('LPOP', r.key .. ':samples')
  end
end

local function push_back(r, pause, started)
  local state = r.state
  state.pushed_until = max(state.pushed_until or 0, now + pause)
  -- Calls that were in flight together meet one overload, and halve the rate once.
  if r.rules.per_second and started >= (state.pushed_at or 0) then
    state.tokens, state.tokens_at, state.pushed_at = min(1, tokens_of(r)), now, now
    state.per_second = max(r.rules.per_second / 100, per_second(r) / 2)
  end
end

-- `ended` has outcome, started, took_us, in_flight and, for a pushback, pause.
local function release(r, holder, ended)
  local state, outcome = r.state, ended.outcome
  r.in_use = r.in_use - call('ZREM', r.key .. ':holders', holder)
  local counted_slow = r.rules.slow and call('ZREM', r.key .. ':started', holder) == 0
  local dropped = outcome == 'timed_out' or outcome == 'pushback'
  local failed = dropped or outcome == 'failed' or outcome == 'retried'
  if outcome == 'pushback' then
    push_back(r, ended.pause or 0, ended.started)
  elseif outcome == 'succeeded' and state.per_second then
    local raised = state.per_second + min(0.5, (r.rules.per_second or 0) / 40)
    state.per_second = raised < (r.rules.per_second or 0) and raised or nil
  end
  if failed or outcome == 'succeeded' then
    if r.rules.breaker then
      observe_call(state, r.rules.breaker, failed, ended.started, limit_of(r))
    end
    if r.rules.adaptive and not counted_slow then
      local kind = dropped and 'dropped' or failed and 'ignored' or 'success'
      add_sample(r, kind, ended.took_us, ended.in_flight)
    end
  end
end
