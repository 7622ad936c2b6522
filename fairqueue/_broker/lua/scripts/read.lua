-- Runs read-only commands at one instant, with the layout checked, in one round trip.
-- Arguments: any number of: how many words follow, then a command and its arguments.
-- Returns {now, then each reply}; a missing value is ''.
return function(ctx, args)
  local replies, at = { ctx.now }, 1
  while args[at] do
    local last = at + args[at]
    replies[#replies + 1] = redis.call(unpack(args, at + 1, last)) or ''
    at = last + 1
  end
  return replies
end
