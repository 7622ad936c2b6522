-- Carries an adaptive resource's samples to a controller, and its limit back.
-- Arguments: resource, and then nothing to read, or to write: the version that was read, how many
-- samples were used, the controller's state, the limit.
-- A read returns {version, the controller's state, samples}; a sample is
-- 'outcome microseconds holders time'. A write is ignored if another process wrote first.
--@include offers
--@include releases

write_even_if_full()
local r, version = load_resource(take()), take_number()
if not r then
  return { 0, '', {} }
end
local state, samples = r.state, r.key .. ':samples'

if not version then
  local slow = r.rules.slow
  for _, holder in ipairs(slow and due_members(r.key .. ':started', now - slow, 100) or {}) do
    call('ZREM', r.key .. ':started', holder)
    add_sample(r, 'dropped', slow * 1000, r.in_use)
  end
  return { state.version or 0, call('GET', r.key .. ':controller') or '', call('LRANGE', samples, 0, -1) }
elseif version == (state.version or 0) then
  call('LTRIM', samples, take_number(), -1)
  call('SET', r.key .. ':controller', take())
  state.version, state.limit = version % 1e12 + 1, take_number()
  save_resources()
end
