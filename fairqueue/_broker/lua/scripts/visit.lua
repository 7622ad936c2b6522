-- A worker at the home shard of some copies (`resources/visitors.lua`).
-- Arguments: '1' if it carries letters; then any number of: a step, the copy, JSON.
--   take     a request, `holder`, and `next_place` if its strand's next task is to ask too.
--            Gives {how it waits}, or {'in', the longest pushback, how that next task waits or ''}.
--   keep     a request. Gives {how it waits}, or {'in'} if room is kept for it.
--   remind   a request
--   decline  strand
--   renew    holder, took_us
--   settle   holder, tokens
--   leave    holder, outcome, took_us, detail
-- Returns {the letters that it lends, what the last step gives}.
local mail = require('records.mail')
local pushback = require('resources.pushback')
local resources = require('resources.resource')
local visitors = require('resources.visitors')
local commit = require('life.commit')

local steps = { remind = visitors.remind }

function steps.take(ctx, r, request)
  local holder, next_place = request.holder, request.next_place
  request.holder, request.next_place = nil, nil
  local waits = visitors.try(ctx, r, request)
  if waits then
    return { waits }
  end
  visitors.enter(ctx, r, request, holder)
  request.misses, request.place = 0, next_place
  return { 'in', pushback.cap_of(r), next_place and visitors.try(ctx, r, request, true) or '' }
end

function steps.keep(ctx, r, request)
  local waits = visitors.try(ctx, r, request)
  if not waits then
    visitors.keep(ctx, r, request)
  end
  return { waits or 'in' }
end

function steps.decline(ctx, r, given)
  visitors.decline(ctx, r, given.strand)
end

function steps.renew(ctx, r, given)
  visitors.renew(ctx, r, given.holder, given.took_us)
end

function steps.settle(ctx, r, given)
  visitors.settle(ctx, r, given.holder, given.tokens)
end

function steps.leave(ctx, r, given)
  visitors.leave(ctx, r, given.holder, given.outcome, given.took_us, given.detail)
end

return function(ctx, args)
  local reply
  ctx.lends_mail = args[1] == '1'
  for at = 2, #args, 3 do
    reply = steps[args[at]](ctx, resources.load(ctx, args[at + 1]), cjson.decode(args[at + 2]))
  end
  commit.save_all(ctx)
  return { ctx.lends_mail and mail.lend(ctx) or {}, reply or {} }
end
