-- A task's retry budget: its successes and retries, fading over about a minute.
-- Arguments: the task's name; '' to count a success, or the ratio to ask for a retry; the floor.
-- Returns 1 if the retry may go ahead.
--@include meter

write_even_if_full()
local key, ratio, least = P .. 'retries:' .. take(), take_number(), take_number()
local at, successes, retries = read_numbers(key)
local kept = math.exp(-max(0, now - (at or now)) / 60000)
successes, retries = (successes or 0) * kept, (retries or 0) * kept
if not ratio then
  successes = successes + 1
elseif retries + 1 <= max(least, successes * ratio) + 0.01 then
  retries = retries + 1
else
  return 0
end
write_numbers(key, 600000, now, successes, retries)
return 1
