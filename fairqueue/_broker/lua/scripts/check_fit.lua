-- For a group that was refused: whether any wait could help.
-- Arguments: the mode, as for `enqueue`, and then demands.
-- Returns the refusal of a demand that can never pass, or nothing.
local admission = require('limits.admission')
local refusals = require('limits.refusals')

return function(ctx, args)
  local demands = admission.read_demands(args, 2)
  local charges = admission.charges_for(ctx, demands)
  local refused = admission.find_lasting_refusal(ctx, demands, charges, args[1] == 'whole')
  return refused and refusals.reply(ctx, refused)
end
