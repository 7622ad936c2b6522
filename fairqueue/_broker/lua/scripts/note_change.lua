-- Adds to the log of changes, which has the newest first. Arguments: JSON of who and what; how many to keep.
-- An entry is its time and that JSON.
return function(ctx, args)
  redis.call('LPUSH', ctx.keys.changes, string.format('%d ', ctx.now) .. args[1])
  redis.call('LTRIM', ctx.keys.changes, 0, args[2] - 1)
end
