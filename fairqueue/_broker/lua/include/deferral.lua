-- How long a deferred task waits for its tenant's rate and quota.
-- Those span queues, so the queues that wait for them stand in a line. Otherwise cheap tasks in one
-- would take every token before a costly task in another had saved enough.
--@include allowance

-- A queue keeps its place this long past its turn, in case its workers are busy.
local PLACE_KEPT_MS = 1000

local function deferral_of(t, allowance, cost)
  local key, wait = P .. 'deferred:' .. t.id, ceil(allowance_wait(allowance, cost) - 1e-6)
  local stored, line, mine = call('GET', key), {}, nil
  for _, turn in ipairs(stored and decode(stored) or {}) do
    if turn.queue == t.q.name or now <= turn.at + PLACE_KEPT_MS then
      line[#line + 1] = turn
      mine = turn.queue == t.q.name and #line or mine
    end
  end
  if line[1] and mine ~= 1 then
    -- It looks again by the front's turn, and past that less and less often.
    wait = max(wait, min(PLACE_KEPT_MS, line[1].at - now + 1), min(50, now - line[1].at + 1))
  end
  if wait > 0 then
    line[mine or #line + 1] = { queue = t.q.name, at = now + wait }
  elseif mine then
    table.remove(line, mine)
  end
  if line[1] then
    call('SET', key, encode(line))
    expire_in(key, max(wait, line[#line].at - now) + PLACE_KEPT_MS)
  elseif stored then
    call('DEL', key)
  end
  return wait
end
