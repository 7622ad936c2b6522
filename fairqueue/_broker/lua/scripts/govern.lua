-- Carries the samples of an adaptive resource's copy to a controller, and its limit back.
-- Arguments: the copy, and then nothing to read, or to write: the version that was read, how many
-- samples were used, the controller's state, the limit.
-- A read returns {version, the controller's state, samples}; a sample is
-- 'outcome microseconds holders time'. A write is ignored if another process wrote first.
local keys = require('call.keys')
local util = require('call.util')
local holding = require('resources.holding')
local resources = require('resources.resource')
local commit = require('life.commit')

local call = redis.call

local function sample_slow_calls(ctx, r)
  local started, slow = keys.resource(ctx, r.name, 'started'), r.rules.slow
  for _, holder in ipairs(util.members_up_to(started, ctx.now - slow, 100)) do
    call('ZREM', started, holder)
    holding.add_sample(ctx, r, 'dropped', slow * 1000, r.in_use)
  end
end

return function(ctx, args)
  local r, version = resources.load(ctx, args[1]), tonumber(args[2] or '')
  if not r.rules.adaptive or r.keyed_of and not r.is_stored then
    return { 0, '', {} }
  end
  local samples, controller = keys.resource(ctx, r.name, 'samples'), keys.resource(ctx, r.name, 'controller')
  if not version then
    if r.rules.slow and r.in_use > 0 then
      sample_slow_calls(ctx, r)
    end
    return { r.state.version or 0, call('GET', controller) or '', call('LRANGE', samples, 0, -1) }
  elseif version == (r.state.version or 0) then
    call('LTRIM', samples, args[3], -1)
    call('SET', controller, args[4])
    r.state.version, r.state.limit = version % 1e12 + 1, tonumber(args[5])
    resources.touch(ctx, r)
    commit.save_all(ctx)
  end
end
