-- Stores part of a process's rules under their digest. The field 'top' comes last, and marks them
-- complete. Rules that nobody stores again expire; a script that misses them asks for them.
-- Each plan's settings are also kept for good, for overrides that outlive the plan's name.
-- Arguments: any number of: field, value.
--@include base

write_even_if_full()
local key = P .. 'rules:' .. ARGV[2]
call('HSETNX', META, 'layout', LAYOUT)
call('HSET', key, unpack(ARGV, 3))
call('EXPIRE', key, 86400)
for i = 3, #ARGV, 2 do
  local field, value = ARGV[i], ARGV[i + 1]
  if sub(field, 1, 2) == 'p:' then
    call('HSET', META, 'plan:' .. sub(field, 3), value)
  elseif field == 'top' then
    -- With this, a command whose own file is broken finds the policy that the workers have.
    call('SET', P .. 'rules:of:' .. decode(value).policy, ARGV[2], 'EX', 86400)
  end
end
