-- Changes the override of a resource or of one of its keys, and applies it to that copy.
-- Arguments: the copy; JSON of rules to set; JSON of rules to remove; '1' to clear what holds it back.
-- With no arguments it takes a step of the pass that applies a resource's change to its keys.
-- Returns 1 if that pass has more to do, or 0.
local keys = require('call.keys')
local resources = require('resources.resource')
local serving = require('flow.serving')
local commit = require('life.commit')
local copies = require('upkeep.copies')

local call = redis.call

local function change(ctx, name, sets, removes, clears)
  local key, is_shared = ctx.keys.resource_overrides, not string.find(name, '=', 1, true)
  local override = cjson.decode(call('HGET', key, name) or '{}')
  for rule, value in pairs(sets) do
    override[rule] = value
  end
  for _, rule in ipairs(removes) do
    override[rule] = nil
  end
  if next(override) then
    call('HSET', key, name, cjson.encode(override))
  else
    call('HDEL', key, name)
  end
  if clears and is_shared then
    call('HINCRBY', key, name .. ' resets', 1)
    call('UNLINK', keys.resource(ctx, name, 'stopped'))
  end
  call('HSET', ctx.keys.meta, '2:resource_overrides', '1')
  ctx.has_resource_overrides = true
  local r = serving.look_at(ctx, name)
  if clears then
    resources.clear(ctx, r)
  end
  if is_shared then
    copies.begin_pass(ctx, '-')
  end
  return is_shared
end

return function(ctx, args)
  local has_more
  if args[1] then
    has_more = change(ctx, args[1], cjson.decode(args[2]), cjson.decode(args[3]), args[4] == '1')
  else
    has_more = copies.step_pass(ctx)
  end
  commit.save_all(ctx)
  return has_more and 1 or 0
end
