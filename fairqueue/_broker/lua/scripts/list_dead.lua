-- Lists dead tasks, the newest first. `reading/search.lua` has the arguments and the result.
-- A record here is the dead list's text without the payload, and "when it is due" is when it died.
local util = require('call.util')
local search = require('reading.search')

local call = redis.call

local PAGE = 100
-- The time of death, the reason, and the fields of `records/task_text.lua`.
local HEAD = '^(%S+ %S+ (%S+) (%S+) ' .. string.rep('%S+ ', 9) .. '(%S+) )'

return function(ctx, args)
  local s, key = search.begin(ctx, args), ctx.keys.dead_times
  local from = s.place ~= '' and call('ZCARD', key) - search.count_before(key, s.place) or 0
  local page = call('ZREVRANGE', key, from, from + PAGE - 1, 'WITHSCORES')
  for i = 1, #page, 2 do
    local stored, place = call('HGET', ctx.keys.dead, page[i]) or '', page[i + 1] .. ' ' .. page[i]
    local head, queue, owner, name = string.match(stored, HEAD)
    if head and search.wants(s, { queue = queue, tenant = util.split_owner(owner), name = name }) then
      search.add_record(s, 'dead', page[i], head, tonumber(page[i + 1]), place)
    end
    ctx.budget = ctx.budget - 1 - #stored / 16384
    if i == 2 * PAGE - 1 or search.is_done(ctx, s) then
      return search.finish(s, place)
    end
  end
  return search.finish(s)
end
