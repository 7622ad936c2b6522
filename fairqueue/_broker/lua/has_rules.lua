-- Does nothing but ask for the caller's rules if Redis lacks them.
--@include rules

return 1
