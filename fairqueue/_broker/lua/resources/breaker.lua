-- A resource's circuit breaker. Its state is part of the resource's.
-- Closed, it counts calls over a rolling window. Open, it lets nothing start until `reopens`.
-- Then `ramp` caps the holders: one probe, doubled by each round of successes up to the limit.
local breaker = {}

function breaker.cap(ctx, state)
  if state.reopens and ctx.now < state.reopens then
    return 0
  end
  return state.ramp or math.huge
end

local function is_failing(now, state, settings, failed)
  local window = math.floor(now / settings.window)
  local tally = state.tally or { window = window - 2 }
  if tally.window ~= window then
    local follows = tally.window == window - 1
    tally = { window = window, calls = 0, errors = 0,
      old_calls = follows and tally.calls or 0, old_errors = follows and tally.errors or 0 }
  end
  tally.calls, tally.errors, state.tally = tally.calls + 1, tally.errors + (failed and 1 or 0), tally
  local weight = 1 - now % settings.window / settings.window
  local calls, errors = tally.calls + tally.old_calls * weight, tally.errors + tally.old_errors * weight
  return failed and calls >= math.max(2, settings.min_calls) and errors >= calls * settings.error_ratio
end

function breaker.observe(ctx, state, settings, failed, started, limit)
  if state.reopens and started < state.reopens then
    return -- It began before the circuit opened, and says nothing of the present.
  elseif failed and state.ramp == 1 or is_failing(ctx.now, state, settings, failed) then
    state.reopens, state.ramp, state.ramp_calls, state.tally = ctx.now + settings.cooldown, 1, 0, nil
  elseif state.ramp and not failed then
    state.ramp_calls = state.ramp_calls + 1
    if state.ramp_calls >= state.ramp then
      state.ramp, state.ramp_calls = state.ramp * 2 < math.min(limit, 64) and state.ramp * 2 or nil, 0
    end
  end
end

return breaker
