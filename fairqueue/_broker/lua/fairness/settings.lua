-- Brings a tenant's record in line with its settings, which a policy or an override may have changed.
local tenants = require('records.tenant')
local clock = require('fairness.clock')

local settings = {}

function settings.is_at_cap(ctx, t)
  local most = tenants.settings(ctx, t).max_running
  return most and t.running >= most or false
end

-- For a tenant that this caller's policy holds back. If that is not the policy that the queue was last
-- rechecked for, the fleet is in the middle of a change, and the next worker to change must recheck too.
function settings.note_hold(ctx, q)
  if q.rechecked_for ~= ctx.rules.policy then
    q.rechecked_for = ''
  end
end

function settings.update_cap(ctx, t)
  t.is_capped = settings.is_at_cap(ctx, t)
  if t.is_capped then
    settings.note_hold(ctx, t.q)
  end
end

-- Returns true if anything changed.
function settings.apply(ctx, t)
  local current = t.settings or tenants.settings(ctx, t)
  local is_paused, is_capped = current.paused or false, current.max_running and settings.is_at_cap(ctx, t)
  is_capped = is_capped or false
  if current.weight == t.weight and is_paused == t.is_paused and is_capped == t.is_capped
    and current.alert_age == t.extra.alert_age then
    return false
  end
  tenants.touch(t)
  if current.weight ~= t.weight then
    clock.set_weight(t, current.weight)
    if t.q.extra.told_at and not ctx.view and t.used > t.q.clock then
      -- On a Cluster this clock may be a second old (`fairness/following.lua`).
      t.extra.inherited, t.q.extra.has_new_debtors = t.used - t.q.clock, true
    end
  end
  if t.is_paused and not is_paused then
    t.since = ctx.now -- Time spent paused is not lateness.
  end
  t.is_paused, t.extra.alert_age = is_paused, current.alert_age
  settings.update_cap(ctx, t)
  return true
end

-- The same, and it lets go of a deferred tenant. The next fetch holds that again if it is still over.
function settings.recheck(ctx, t)
  settings.apply(ctx, t)
  if t.held_until > 0 or t.since > ctx.now then
    tenants.touch(t)
    t.held_until, t.since = 0, math.min(t.since, ctx.now)
  end
end

return settings
