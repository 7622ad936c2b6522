-- A copy's two rates, which are both evenly paced: starts, and tokens.
--
-- Tokens are paid for afterwards. A call may start when nothing is owed, and then owes its amount, so a
-- large amount gets in as easily as a small one. In the copy's state:
--   tokens, tokens_at     the starts that it has in hand
--   balance, balance_at   the tokens that it has in hand, or owes
--   per_second            the rate of starts, while a pushback has slowed it
--   token_share           the part of the rate of tokens that is used, while a pushback has slowed it
local min, max, ceil = math.min, math.max, math.ceil

-- What may be saved up, which keeps the time that a wake-up takes from adding up.
local SLACK_S = 0.05
-- Each pushback costs a tenth of the rate of tokens, and a hundred successes win that back.
local TOKEN_CUT, TOKEN_RAISE = 0.9, 0.001
local EPSILON = 1e-9

local pace = {}

local function starts_a_second(r)
  return min(r.rules.per_second, r.state.per_second or math.huge)
end

local function tokens_a_second(r)
  return r.rules.tokens[1] / r.rules.tokens[2] * 1000 * (r.state.token_share or 1)
end

local function starts_in_hand(ctx, r)
  local state, rate = r.state, starts_a_second(r)
  if not state.tokens then
    return 1
  end
  return min(1 + rate * SLACK_S, state.tokens + max(0, ctx.now - state.tokens_at) / 1000 * rate)
end

local function balance_of(ctx, r)
  local state, rate = r.state, tokens_a_second(r)
  if not state.balance then
    return 0
  end
  -- Small calls that wait for the rate of starts leave their tokens to the large ones.
  local most = rate * min(1, SLACK_S + (r.rules.per_second and 2 / starts_a_second(r) or 0))
  return max(state.balance, min(most, state.balance + max(0, ctx.now - state.balance_at) / 1000 * rate))
end

-- Which rate holds the next call back for longest, 'rate' or 'tokens', and until when. Nil if neither
-- does. The arguments are what has been promised to others.
function pace.obstacle(ctx, r, starts, tokens)
  local start_in = r.rules.per_second and (1 + starts - starts_in_hand(ctx, r)) / starts_a_second(r) or 0
  local tokens_in = r.rules.tokens and (tokens - balance_of(ctx, r)) / tokens_a_second(r) or 0
  local wait_s = max(start_in, tokens_in)
  if wait_s > EPSILON then
    return tokens_in >= start_in and 'tokens' or 'rate', ctx.now + max(1, ceil(wait_s * 1000 - 1e-6))
  end
end

-- A negative amount is a refund. It is kept, up to a second's worth or its own size.
function pace.spend_tokens(ctx, r, tokens)
  if r.rules.tokens then
    local balance = min(balance_of(ctx, r) - tokens, max(-tokens, tokens_a_second(r)))
    r.state.balance, r.state.balance_at = balance, ctx.now
  end
end

function pace.spend(ctx, r, tokens)
  if r.rules.per_second then
    r.state.tokens, r.state.tokens_at = starts_in_hand(ctx, r) - 1, ctx.now
  end
  pace.spend_tokens(ctx, r, tokens)
end

-- For a call that was paid for, and did not start.
function pace.give_back(ctx, r, tokens)
  if r.rules.per_second then
    r.state.tokens, r.state.tokens_at = starts_in_hand(ctx, r) + 1, ctx.now
  end
  pace.spend_tokens(ctx, r, -tokens)
end

-- The seconds of a rate that a call uses up.
function pace.seconds_of(r, kind, tokens)
  if kind == 'tokens' then
    return r.rules.tokens and tokens / r.rules.tokens[1] * r.rules.tokens[2] / 1000 or 0
  end
  return r.rules.per_second and 1 / r.rules.per_second or 0
end

function pace.slow_down(ctx, r)
  local state = r.state
  if r.rules.per_second then
    state.tokens, state.tokens_at = min(1, starts_in_hand(ctx, r)), ctx.now
    state.per_second = max(r.rules.per_second / 100, starts_a_second(r) / 2)
  end
  if r.rules.tokens then
    state.balance, state.balance_at = min(0, balance_of(ctx, r)), ctx.now
    state.token_share = max(0.1, (state.token_share or 1) * TOKEN_CUT)
  end
end

function pace.speed_up(r)
  local state, most = r.state, r.rules.per_second or 0
  if state.per_second then
    local raised = state.per_second + min(0.5, most / 40)
    state.per_second = raised < most and raised or nil
  end
  if state.token_share then
    -- Far below the rate it comes back sooner, or one long outage would slow it for hours.
    local raised = state.token_share + TOKEN_RAISE * (state.token_share < 0.75 and 10 or 1)
    state.token_share = raised < 1 and raised or nil
  end
end

return pace
