-- Runs one small command that a worker needs in order to start or stop, even on a full Redis.
-- Arguments: the command and its arguments. Returns its reply.
--@include base

write_even_if_full()
return call(unpack(ARGV, 3))
