-- Adds arrivals to a batch that is not yet admitted. They expire unless it is.
-- Arguments: the batch's id; 'started' if a full Redis must take them too; how many are staged
-- already, so that a repeat adds nothing; the arrivals. With none, it discards the batch.
-- Returns how many are staged.
--@include base

local key = P .. 'batch:' .. take() .. ':arrivals'
if take() == 'started' then
  write_even_if_full()
end
local before = take_number()
if #ARGV == taken then
  call('UNLINK', key)
elseif call('LLEN', key) == before then
  call('RPUSH', key, unpack(ARGV, taken + 1))
  expire_in(key, 600000)
end
return call('LLEN', key)
