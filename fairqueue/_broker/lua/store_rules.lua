-- Stores part of a process's rules under their digest. The field 'top' comes last, and marks them
-- complete. Rules that nobody stores again expire; a script that misses them asks for them.
-- Arguments: any number of: field, value.
--@include base

write_even_if_full()
local key = P .. 'rules:' .. ARGV[2]
call('HSETNX', META, 'layout', LAYOUT)
call('HSET', key, unpack(ARGV, 3))
call('EXPIRE', key, 86400)
