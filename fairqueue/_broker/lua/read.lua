-- Runs read-only commands at one instant, with the layout checked, in one round trip.
-- Arguments: any number of: how many words follow, then a command and its arguments.
-- Returns {now, then each reply}; a missing value is ''.
--@include base

local replies = { now }
for words in take_number do
  replies[#replies + 1] = call(unpack(ARGV, taken + 1, taken + words)) or ''
  taken = taken + words
end
return replies
