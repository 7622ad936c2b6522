-- The token bucket and GCRA.
local meter = require('limits.meter')

local floor, min, max = math.floor, math.min, math.max

local buckets = {}

-- `save` is given the tokens that are left, and the milliseconds until the bucket is full.
local function bucket_of(ctx, key, tokens, per_ms, burst, save)
  return {
    capacity = burst, left = tokens, reason = false, limit = false, window = false,
    wait = function(cost)
      return cost - tokens > meter.EPSILON and (cost - tokens) / per_ms or 0
    end,
    spend = function(cost)
      tokens = min(burst, tokens - cost)
      save(ctx, key, tokens, (burst - tokens) / per_ms)
    end,
  }
end

local function save_tokens(ctx, key, left, full_in)
  meter.write(ctx, key, full_in, left, ctx.now_us)
end

function buckets.token_bucket(ctx, key, limit, period, burst)
  local tokens, at_us = meter.read(ctx, key)
  tokens = tokens and min(burst, tokens + max(0, ctx.now_us - at_us) / 1000 * limit / period) or burst
  return bucket_of(ctx, key, tokens, limit / period, burst, save_tokens)
end

-- GCRA keeps only the time at which the bucket is full again: whole microseconds, and their fraction.
local function save_full_time(ctx, key, _, full_in)
  meter.write(ctx, key, full_in, ctx.now_us + floor(full_in * 1000), full_in * 1000 % 1)
end

function buckets.gcra(ctx, key, limit, period, burst)
  local full_us, fraction = meter.read(ctx, key)
  local owed = full_us and max(0, full_us - ctx.now_us + fraction) / 1000 * limit / period or 0
  return bucket_of(ctx, key, burst - owed, limit / period, burst, save_full_time)
end

return buckets
