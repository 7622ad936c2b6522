-- Does nothing, but like every script it asks for the caller's rules if Redis lacks them.
return function()
  return 1
end
