-- Opens the meter of a rate.
--@include buckets
--@include windows

local function open_rate(name, algorithm, rate, burst)
  local open = buckets[algorithm] or windows[algorithm]
  return open(P .. 'rate:' .. algorithm .. ':' .. name, rate[1], rate[2], burst or rate[1])
end
