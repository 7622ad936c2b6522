-- Keeps tenants that come and go from starving one that stays.
--
-- A tenant pays for a task after it has run, by waiting until the clock has caught up with it. One that
-- leaves never pays. If each new id started level with the clock, a stream of them would always be first,
-- and the clock would stand still. So what leavers owe is noted as the queue's `unpaid`, and newcomers
-- take it over: a stream of one-off ids then waits as one tenant with the same tasks would.
--
-- This must not hurt a quiet tenant, so
--   one usual debt is free, and a newcomer takes over at most two;
--   the usual debt starts at the queue's median task, and a few long tasks raise it only a little;
--   `unpaid` fades as the clock passes the debts, unless a newcomer is still waiting one out.
local min, max = math.min, math.max

-- The usual debt is never more than this many median tasks.
local MOST_USUAL = 4

local newcomers = {}

-- Moves an estimate of the median a step toward what a task was billed.
function newcomers.note_task(q, us)
  local median = q.median_us
  if median == 0 then
    q.median_us = us
  else
    q.median_us = us > median and min(us, median * 1.125) or max(us, median / 1.125)
  end
end

-- For a tenant whose work has run out.
function newcomers.note_leaver(t)
  local q = t.among
  local owed_ns = (t.used - q.clock) * t.weight
  if owed_ns <= 0 then
    return
  end
  local median_ns = q.median_us * 1000
  local usual = q.unpaid > 0 and min(q.usual_debt, MOST_USUAL * median_ns) or median_ns
  owed_ns = min(owed_ns, 2 * usual)
  q.usual_debt = usual + (owed_ns - usual) / 8
  local debt = owed_ns / t.weight
  -- One shard of a Cluster meets only its part of the newcomers, so it waits that much longer for the next.
  q.unpaid, q.unpaid_until = q.unpaid + debt, max(q.unpaid_until, q.clock + debt * (q.extra.shards or 1))
  t.extra.left_unpaid = debt
end

-- For a tenant that has work again. Returns the debt that it takes over.
function newcomers.admit(t)
  local q, left_unpaid = t.among, t.extra.left_unpaid
  t.extra.left_unpaid = nil
  if t.used > max(q.clock, q.lifted) then
    -- It has come back to pay its own.
    q.unpaid = max(0, q.unpaid - (left_unpaid or 0))
    return 0
  end
  local usual = q.usual_debt / t.weight
  local debt = min(q.unpaid - usual, 2 * usual)
  if debt <= 0 then
    return 0
  end
  q.unpaid, q.inherited_until = q.unpaid - debt, max(q.inherited_until, q.clock + debt)
  return debt
end

-- For a clock that is about to move forward to `to`.
function newcomers.fade(q, to)
  local from = max(q.clock, q.inherited_until)
  if to <= from then
    return
  elseif to >= q.unpaid_until then
    q.unpaid = 0
  else
    q.unpaid = q.unpaid * (q.unpaid_until - to) / (q.unpaid_until - from)
  end
end

return newcomers
