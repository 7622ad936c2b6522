-- Signs off letters that have arrived, and lends more.
-- Arguments: '1' to lend more; the stamp of those that have arrived; their texts.
-- Returns what `records/mail.lua` lends.
local mail = require('records.mail')

return function(ctx, args)
  for at = 3, #args do
    mail.sign_off(ctx, args[2], args[at])
  end
  return args[1] == '1' and mail.lend(ctx) or {}
end
