-- After a change of policy, frees some held tenants, so that a fetch judges them by the new one.
-- Arguments: queue, and the cursor that the last call returned, at first '0'.
-- Returns the cursor, which is '0' again at the end.
--@include tenants

write_even_if_full()
local q = load_queue(take())
local page = call('ZSCAN', q.key .. ':timers', take(), 'COUNT', 24)
for i = 1, #page[2], 2 do
  local state = load_tenant(q, page[2][i]).state
  state.held_until, state.since = nil, now
end
q.wakes = q.state.queued > 0
save_all()
return page[1]
