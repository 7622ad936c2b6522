-- Changes a tenant's override, and applies it to the work that the tenant has waiting.
-- Arguments: tenant; JSON of keys to set; JSON of keys to remove.
--@include tenants

write_even_if_full()
local tenant = take()
local override = lay_over(override_of(tenant) or {}, decode(take()))
for _, key in ipairs(decode(take())) do
  override[key] = nil
end
if next(override) then
  call('HSET', P .. 'overrides', tenant, encode(override))
else
  call('HDEL', P .. 'overrides', tenant)
end
call(override.paused and 'SADD' or 'SREM', P .. 'paused', tenant)
meta[2] = call('HINCRBY', META, 'overrides', 1)

for _, name in ipairs(call('SMEMBERS', P .. 'queues')) do
  if call('HEXISTS', P .. 'q:' .. name .. ':tenants', tenant) == 1 then
    -- The next fetch holds the tenant again if it is still over a limit.
    local state = load_tenant(load_queue(name), tenant).state
    -- Time spent paused is not lateness.
    state.since = state.paused and now or state.since and min(state.since, now)
    state.paused, state.capped, state.held_until = override.paused, nil, nil
  end
end
save_all()
