-- Applies layout 1's revokes to the tasks that are in layout 2. Those that match none stay where they are,
-- for its workers and for tasks that have not moved yet.
-- Layout 1 sets `revokes` in `meta` to 1 at each revoke, and takes any value there as "there are some".
-- Arguments: the cursor that the last call returned, at first '0'. Returns it, or '' at the end.
local keys = require('call.keys')
local commit = require('life.commit')
local revoking = require('life.revoking')
local layout1 = require('upgrade.layout1')

local call = redis.call

return function(ctx, args)
  if args[1] == '0' then
    if call('HGET', ctx.keys.meta, 'revokes') ~= '1' then
      return ''
    end
    call('HSET', ctx.keys.meta, 'revokes', 'seen')
  end
  local key = layout1.key(ctx, 'revoked')
  local page = call('ZSCAN', key, args[1], 'COUNT', '40')
  for i = 1, #page[2], 2 do
    local id = page[2][i]
    if call('HEXISTS', ctx.keys.tasks, id) + call('EXISTS', keys.copies(ctx, id)) > 0 then
      local cursor = ''
      repeat
        cursor = revoking.revoke_id(ctx, id, cursor, tonumber(page[2][i + 1]))
      until cursor == ''
      call('ZREM', key, id)
    end
  end
  commit.save_all(ctx)
  return page[1] == '0' and '' or page[1]
end
