-- Ends a worker's wait on this shard. Arguments: the key of its own that it blocks on, beside its queues'.
-- The token expires, since the wait may have ended already.
return function(_, args)
  redis.call('ZADD', args[1], '0', 'work')
  return redis.call('PEXPIRE', args[1], '2000')
end
