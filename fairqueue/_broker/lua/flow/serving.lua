-- Gives the room of a copy to those who wait for it.
local util = require('call.util')
local queues = require('records.queue')
local tenants = require('records.tenant')
local wake = require('records.wake')
local accounts = require('resources.accounts')
local callers = require('resources.callers')
local offers = require('resources.offers')
local resources = require('resources.resource')
local saving = require('resources.saving')
local visitors = require('resources.visitors')
local waiters = require('resources.waiters')
local member_choice = require('fairness.member_choice')
local needs = require('flow.needs')
local strands = require('flow.strands')

local earlier = util.earlier

local DUE_A_CALL = 8

local serving = {}

local function wake_sleepers(ctx, r)
  local state = r.state
  while state.wakes_at and state.wakes_at <= ctx.now and ctx.budget > 0 do
    local id, tenant = waiters.next_to_wake(ctx, r)
    local s = id and not ctx.keys.shard and strands.load_by_id(ctx, id)
    if id and not s then
      visitors.wake(ctx, r, tenant, id)
    elseif s and s.state.at == r.name and tenants.is_held_lane(s.state.lane) then
      needs.wake(ctx, s, r)
    elseif s then
      waiters.remove_sleeper(ctx, r, tenant, id) -- Redis has evicted its record.
    end
    ctx.budget = ctx.budget - 2
  end
end

-- Returns true if the strand got an offer.
local function serve_next_strand(ctx, r)
  local id, tenant = waiters.first(ctx, r)
  if id and ctx.keys.shard then
    return visitors.take_turn(ctx, r, tenant, id)
  end
  local s = id and strands.load_by_id(ctx, id)
  if s and s.state.at == r.name and not tenants.is_held_lane(s.state.lane) then
    local is_capped = s.m and member_choice.is_capped(ctx, s.m)
    return needs.take_turn(ctx, s, r, tenants.can_start(s.t) and not (s.t.q.is_paused or is_capped))
  elseif s then
    waiters.remove(ctx, r, tenant, id) -- Redis has evicted its record.
  end
end

-- Returns when time alone could let the next one in, or 0. Nil if it has stopped after one offer.
local function let_in(ctx, r, stops_after_one)
  local state = r.state
  while state.weight or callers.are_ready(ctx, r) do
    local kind, opens_at = offers.obstacle(ctx, r)
    -- Work that waits for a key which has stopped takes its turn all the same, and is then held.
    if kind and not (kind == 'stop' and r.keyed_of and state.weight) then
      accounts.note_scarcity(ctx, r, kind)
      return earlier(opens_at, kind ~= 'stop' and offers.next_lapse(ctx, r) or 0)
    elseif ctx.budget <= 0 then
      return ctx.now
    elseif ctx.keys.shard and visitors.led_until(ctx, r) then
      return visitors.led_until(ctx, r)
    elseif not kind and (state.callers_go_next or not state.weight) and callers.are_ready(ctx, r) then
      callers.grant_to_first(ctx, r)
      state.callers_go_next = nil
    else
      state.callers_go_next = state.has_callers
      if serve_next_strand(ctx, r) and stops_after_one then
        return nil
      end
    end
    ctx.budget = ctx.budget - 2
  end
  return offers.next_lapse(ctx, r)
end

-- Returns true if it is done.
local function serve(ctx, r, stops_after_one)
  if r.state.offers then
    offers.drop_lapsed(ctx, r)
  end
  wake_sleepers(ctx, r)
  local opens_at = let_in(ctx, r, stops_after_one)
  r.timer, r.is_unserved = earlier(opens_at, r.state.wakes_at), not opens_at
  return opens_at ~= nil
end

-- Serves each copy that the call has touched since this was last done. That may touch more.
function serving.serve_all(ctx, stops_after_one)
  local unserved, at, left = ctx.unserved, 1, {}
  while unserved and unserved[at] do
    left[#left + 1] = not serve(ctx, unserved[at], stops_after_one) and unserved[at] or nil
    at = at + 1
  end
  ctx.unserved = left[1] and left or false
end

-- For a fetch, before each start. A tenant that has an offer waits again only once its task has started, so
-- several offers at once would go to different tenants whatever their weights.
-- Half of the budget is kept for the start.
function serving.serve_one_each(ctx)
  local reserve = ctx.budget / 2
  ctx.budget = ctx.budget - reserve
  serving.serve_all(ctx, true)
  ctx.budget = math.max(0, ctx.budget) + reserve
end

-- For a copy that an index has named, and may name wrongly if Redis has evicted a key.
function serving.look_at(ctx, name)
  local r = resources.touch(ctx, resources.load(ctx, name))
  r.was_looked_at, ctx.budget = true, ctx.budget - 2
  return r
end

-- Has some of the copies served whose time has come.
function serving.catch_up(ctx)
  if ctx.resource_timer > 0 and ctx.resource_timer <= ctx.now then
    local due = util.members_up_to(ctx.keys.resource_timers, ctx.now, DUE_A_CALL)
    for _, name in ipairs(due) do
      serving.look_at(ctx, name)
    end
    if not due[1] then
      saving.note_first_timer(ctx)
    end
  end
end

-- Serves and writes every copy that the call has changed.
function serving.finish(ctx)
  serving.serve_all(ctx)
  for _, r in pairs(ctx.resources) do
    local state = r.state
    -- An idle worker has to learn of the new time, or nobody would come back for it.
    if r.timer > 0 and r.timer ~= state.timer and (state.weight or state.wakes_at) then
      if not ctx.keys.shard then
        queues.load(ctx, state.queue).wakes = true
      elseif not ctx.view then -- The queue may have no record on this shard.
        wake.queue(ctx, state.queue)
      end
    end
  end
  saving.save_all(ctx)
end

return serving
