-- Stores part of a process's rules under their digest. The field 'top' comes last, and marks them
-- complete. Rules go a day after they were stored; a script that misses them asks for them again. They
-- have no expiry, since a full Redis may evict any key that has one.
-- Each plan's settings are also kept for good, for overrides that outlive the plan's name.
-- Arguments: the digest, and any number of: field, value.
local keys = require('call.keys')
local util = require('call.util')

local call = redis.call

local KEPT_MS = 86400000

local function forget_old(ctx)
  for _, digest in ipairs(util.members_up_to(ctx.keys.rule_times, ctx.now - KEPT_MS, 10)) do
    local top = call('HGET', keys.rules(ctx, digest), 'top')
    local policy = top and cjson.decode(top).policy
    if policy and call('HGET', ctx.keys.rules_by_policy, policy) == digest then
      call('HDEL', ctx.keys.rules_by_policy, policy)
    end
    call('UNLINK', keys.rules(ctx, digest))
    call('ZREM', ctx.keys.rule_times, digest)
  end
end

return function(ctx, args)
  local digest = args[1]
  call('ZADD', ctx.keys.rule_times, util.int(ctx.now), digest)
  forget_old(ctx)
  -- Layout 1 refuses any higher number here, and layout 2 has keys of its own.
  call('HSETNX', ctx.keys.meta, 'layout', '1')
  call('HSET', keys.rules(ctx, digest), unpack(args, 2))
  for at = 2, #args, 2 do
    local field, value = args[at], args[at + 1]
    if string.sub(field, 1, 2) == 'p:' then
      call('HSET', ctx.keys.meta, 'plan:' .. string.sub(field, 3), value)
    elseif field == 'top' then
      -- With this, a command whose own file is broken finds the policy that the workers have.
      call('HSET', ctx.keys.rules_by_policy, cjson.decode(value).policy, digest)
    end
  end
end
