-- The way into every script. It checks the layout, and gives the script its context.
--
-- The first key is `meta`. Every other key shares its prefix, and so its hash tag.
-- The last three arguments are taken off before the script sees the rest:
--   the script's name
--   the time in microseconds, or '' for the clock of Redis
--   the digest of the caller's rules, or '' for a script that needs none
--
-- Times are whole milliseconds unless a name says otherwise, and 0 is "none".
-- Every name (queue, tenant, resource, task) arrives escaped, so it holds no separator.
local keys = require('call.keys')
local rules = require('call.rules')

local call = redis.call

local LAYOUT = 2
-- Loops spend from a budget, and stop when it is gone: a unit for a task, one more for each
-- 4 kB of it, and three to five for a tenant. The caller then calls again.
local BUDGET = 160
-- A move's mark that is further ahead than this means that the clock has been set back.
local LONGEST_MARK_MS = 10000

local main = {}

-- `find_script` gives the function in `scripts/` that has a name.
function main.run(find_script, meta_key, args)
  local last = #args
  local name, now_us, digest = args[last - 2], args[last - 1], args[last]
  args[last - 2], args[last - 1], args[last] = nil, nil, nil
  local is_clock_injected = now_us ~= ''
  if is_clock_injected then
    now_us = tonumber(now_us)
  else
    local time = call('TIME')
    now_us = time[1] * 1000000 + time[2]
  end
  local meta = call('HMGET', meta_key, 'layout', 'overrides', 'trace', '2:subscriptions', '2:revokes',
    '2:resource_timer', '2:resource_overrides', '2:moving_until')
  if meta[1] and meta[1] ~= '1' and tonumber(meta[1]) > LAYOUT then
    return redis.error_reply('FQ_LAYOUT ' .. meta[1])
  end
  local ctx = {
    keys = keys.open(meta_key),
    now_us = now_us,
    now = (now_us - now_us % 1000) / 1000,
    is_clock_injected = is_clock_injected,
    budget = BUDGET,
    has_overrides = meta[2],
    trace_channel = meta[3],
    has_subscriptions = meta[4],
    has_revokes = meta[5],
    resource_timer = meta[6] and tonumber(meta[6]) or 0,
    has_resource_overrides = meta[7],
    rules = false,
    -- The records that this call has read, by name. `life/commit.lua` writes them back. It gets `resources`,
    -- `strands`, `locks`, `runs` and `groups` in the same way when it first reads one of those.
    queues = {},
  }
  if meta[8] then
    -- `fairqueue move` is taking the tasks out, so none starts. Its mark lapses unless it is renewed.
    ctx.is_moving = meta[8] - ctx.now > 0 and meta[8] - ctx.now <= LONGEST_MARK_MS
  end
  if digest ~= '' then
    ctx.rules = rules.open(ctx, digest, not meta[1])
    if not ctx.rules then
      return redis.error_reply('FQ_RULES missing')
    end
  end
  return find_script(name)(ctx, args)
end

return main
