-- Runs one small command that a worker needs in order to start or stop, even on a full Redis.
-- Arguments: the command and its arguments. Returns its reply.
return function(_, args)
  return redis.call(unpack(args))
end
