-- A strand of tasks that need the same copies of resources. Its name is a lane's with the keys put in,
-- such as '0host=example.com+llm', and then its member if it has one and is no suspect.
--
-- It waits at one copy at a time, the first that is closed, and takes nothing from the others. So it
-- could find another closed whenever its turn comes. After two such misses it keeps its offers from the
-- copies before the one that it waits at. All strands name their copies in one order, so none waits for
-- another in a circle. A kept offer lapses too, and lasts twice as long after each miss.
--
-- In its record:
--   at           the copy that it waits at
--   place        its place among its tenant's strands there: by priority, and then by when it began to wait
--                or by its member's turn
--   misses       the turns that it has had in vain
--   is_offered   it has had an offer, and has not been tried since
local util = require('call.util')
local offers = require('resources.offers')
local resources = require('resources.resource')
local waiters = require('resources.waiters')
local member_choice = require('fairness.member_choice')
local strands = require('flow.strands')

local match, min, max = string.match, math.min, math.max

local WAITING, HELD = 'w:resource', 'h:resource'
local OFFER_MS, KEEPS_AFTER, MOST_DOUBLINGS = 1000, 2, 12

local needs = { WAITING = WAITING, HELD = HELD }

function needs.name_for(task)
  local copy_keys = task.flow and task.flow.keys
  local member = task.member and string.sub(task.lane, 2, 2) ~= '!' and '/' .. task.member or ''
  if not copy_keys then
    return task.lane .. member
  end
  return string.sub(task.lane, 1, 1) .. string.gsub(string.sub(task.lane, 2), '[^+!]+', function(resource)
    return (copy_keys[resource] or '') ~= '' and resource .. '=' .. copy_keys[resource]
  end) .. member
end

function needs.names_in(name)
  local found = {}
  for copy in string.gmatch(match(name, '^.([^/]*)'), '[^+!]+') do
    found[#found + 1] = copy
  end
  return found
end

-- The copies that a strand's name has, but for those that the caller's policy lacks.
-- On a Cluster it has none here (`flow/asking.lua`).
function needs.copies_in(ctx, name)
  local found = {}
  for _, copy in ipairs(ctx.keys.shard and found or needs.names_in(name)) do
    local r = resources.load(ctx, copy)
    found[#found + 1] = r.is_known and r or nil
  end
  return found
end

-- At most a period's worth. Work that cannot be refused may ask for any amount.
function needs.tokens_from(r, tokens)
  return min(tokens and tokens[r.keyed_of or r.name] or 0, r.rules.tokens and r.rules.tokens[1] or math.huge)
end

local function place_as_ready(s, goes_first)
  local priority, suspect = match(s.name, '^(.)(!?)')
  strands.place(s, (goes_first and tonumber(priority) and '/' or priority) .. suspect .. '*')
  s.t.q.is_dry = false
end

needs.place_as_ready = place_as_ready

function needs.new_place(ctx, s)
  local priority = tonumber(string.sub(s.name, 1, 1)) or -1 -- It has been bumped.
  return priority * 1e13 + (member_choice.turn_of(ctx, s.t, s.member) or ctx.now)
end

function needs.place_of(ctx, s)
  return s.state.place or needs.new_place(ctx, s)
end

local function offer_ms(s)
  return OFFER_MS * 2 ^ min(MOST_DOUBLINGS, max(0, (s.state.misses or 0) - 1))
end

local function offer(ctx, s, r, lasts)
  local is_firm = (s.state.misses or 0) >= KEEPS_AFTER
  offers.make(ctx, r, s.id, s.t.id, needs.tokens_from(r, s.state.tokens), lasts, is_firm)
end

local function wait_at(ctx, s, r, held_until, is_backlogged)
  local state = s.state
  state.at, state.place = r.name, needs.place_of(ctx, s)
  if held_until then
    waiters.add_sleeper(ctx, r, s.t, s.id, state.place, held_until)
  else
    waiters.add(ctx, r, s.t, s.id, state.place, is_backlogged)
  end
  strands.place(s, held_until and HELD or WAITING)
end

local function stop_waiting(ctx, s)
  local state = s.state
  if state.at and not ctx.keys.shard then
    local remove = state.lane == HELD and waiters.remove_sleeper or waiters.remove
    remove(ctx, resources.load(ctx, state.at), s.t.id, s.id)
  end
  state.at = nil
end

-- The position of the copy that the strand must wait at, and until when it is held there, if it is.
local function find_closed(ctx, s, copies)
  for i, r in ipairs(copies) do
    local held_until = waiters.held_until(ctx, r, s.t.id)
    if held_until then
      return i, held_until
    end
  end
  for i, r in ipairs(copies) do
    if not offers.may_enter(ctx, r, s.id) then
      return i
    end
  end
end

-- Returns true if its front task may start now. Otherwise the strand waits.
function needs.try(ctx, s, is_backlogged)
  local state, copies = s.state, needs.copies_in(ctx, s.name)
  local closed, held_until = find_closed(ctx, s, copies)
  if not closed then
    return true
  elseif state.is_offered then
    state.misses, state.is_offered = (state.misses or 0) + 1, nil
  end
  local is_stopped = held_until or resources.stopped_until(ctx, copies[closed])
  local keeps = (state.misses or 0) >= KEEPS_AFTER and not is_stopped
  for i, r in ipairs(copies) do
    if keeps and i < closed then
      offer(ctx, s, r, offer_ms(s))
    else
      offers.withdraw(ctx, r, s.id)
    end
  end
  wait_at(ctx, s, copies[closed], held_until, is_backlogged)
  return false
end

-- For a strand that is new, or has a new front because the last has started.
function needs.arrive(ctx, s, is_backlogged)
  if needs.try(ctx, s, is_backlogged) then
    place_as_ready(s)
  end
end

-- Takes the strand out of every copy. It is empty, or its front has started.
function needs.leave(ctx, s)
  local state = s.state
  stop_waiting(ctx, s)
  if state.is_offered or state.misses then
    for _, r in ipairs(needs.copies_in(ctx, s.name)) do
      offers.withdraw(ctx, r, s.id)
    end
  end
  state.place, state.misses, state.is_offered = nil, nil, nil
end

-- For the strand that is next at a copy, which has room or holds it back. `can_start` is false while its
-- tenant or its queue would leave an offer unused. Returns true if it has an offer now.
function needs.take_turn(ctx, s, r, can_start)
  stop_waiting(ctx, s)
  if not can_start then
    place_as_ready(s)
    return false
  end
  local lasts, others_wait = min(ctx.rules.lease, offer_ms(s)), false
  s.state.is_offered = true
  offer(ctx, s, r, lasts)
  if needs.try(ctx, s, true) then
    offers.withdraw(ctx, r, s.id) -- The caller's policy may lack this copy.
    for _, copy in ipairs(needs.copies_in(ctx, s.name)) do
      offer(ctx, s, copy, lasts)
      others_wait = others_wait or copy.state.weight or copy.state.has_callers
    end
    place_as_ready(s, others_wait)
    return true
  end
end

-- For a strand that was held at a copy. That time is not lateness.
function needs.wake(ctx, s, r)
  stop_waiting(ctx, s)
  s.state.since = ctx.now
  wait_at(ctx, s, r, nil, r.state.ramp) -- The tenants keep their order, so that probes rotate among them.
end

-- Lists a waiting strand again, with its tenant's weight as it is now, whatever Redis has evicted.
function needs.review(ctx, s)
  local state = s.state
  if util.is_from_the_future(ctx, state.since) then
    strands.place(s, nil)
    state.since = nil
  end
  local r = resources.load(ctx, state.at)
  if state.lane == HELD then
    wait_at(ctx, s, r, waiters.held_until(ctx, r, s.t.id) or ctx.now)
  else
    wait_at(ctx, s, r, nil, true)
  end
end

return needs
