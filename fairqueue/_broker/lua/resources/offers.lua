-- Who gets a resource's next slot.
-- Parties that found a resource closed stand in its line: queues with a free worker slot, and '*'
-- for all `fq.slot` callers. A freed slot is offered to the party in front, which then leaves the
-- line, so the resource rotates among them. An offer that is not taken lapses.
local keys = require('call.keys')
local util = require('call.util')
local wake = require('records.wake')
local resources = require('resources.resource')

local call, min = redis.call, math.min

local OFFER_MS, MOST_GRANTS = 1000, 64

local offers = { CALLERS = '*' }

local function place_in_line(r, party)
  for position, place in ipairs(r.state.line) do
    if place.party == party then
      return position, place
    end
  end
end

function offers.join_line(r, party)
  if not place_in_line(r, party) then
    table.insert(r.state.line, { party = party })
  end
end

function offers.leave_line(r, party)
  local position = place_in_line(r, party)
  if position then
    table.remove(r.state.line, position)
    r.state.patience[party] = nil
  end
end

-- The first caller holds the slot at once, on a short lease until it hears of that.
-- Returns true if more callers wait.
local function grant_to_caller(ctx, r)
  local waiting = keys.resource(ctx, r.name, 'waiting')
  local caller = call('ZPOPMIN', waiting)[1]
  if not caller then
    return false
  end
  r.grants = (r.grants or 0) + 1
  call('ZREM', keys.resource(ctx, r.name, 'alive'), caller)
  resources.acquire(ctx, r, caller, min(ctx.rules.lease, 2 * OFFER_MS))
  local inbox = keys.inbox(ctx, string.match(caller, '^(.+)%.'))
  call('RPUSH', inbox, caller)
  call('PEXPIRE', inbox, util.lifetime(ctx, 10000))
  return call('EXISTS', waiting) == 1
end

-- Offers the free slots down the line. Returns how many are left for anyone, and when to look again.
function offers.offer(ctx, r)
  local line, patience, position, offered, lapses = r.state.line, r.state.patience, 1, 0, 0
  local room, grows = resources.room_in(ctx, r)
  while line[position] do
    local place = line[position]
    if offered >= room or place.party == offers.CALLERS and r.grants == MOST_GRANTS then
      place.lapses, position = nil, position + 1
    elseif place.party == offers.CALLERS then
      table.remove(line, position)
      if grant_to_caller(ctx, r) then
        table.insert(line, place)
      end
      room, grows = resources.room_in(ctx, r)
    elseif place.lapses and ctx.now >= place.lapses then
      -- Its workers are busy or gone. The next offer lasts longer, so that long tasks get a slot too.
      patience[place.party] = min(ctx.rules.lease, 2 * (patience[place.party] or OFFER_MS))
      table.remove(line, position)
    else
      if not place.lapses then
        place.lapses = ctx.now + (patience[place.party] or OFFER_MS)
        wake.queue(ctx, place.party)
      end
      position, offered, lapses = position + 1, offered + 1, util.earlier(lapses, place.lapses)
    end
  end
  return room - offered, r.grants == MOST_GRANTS and ctx.now or util.earlier(grows, lapses)
end

-- Whether the party may take a slot now. If not, it joins the line and learns when to ask again.
function offers.may_enter(ctx, r, party)
  local spare, again = offers.offer(ctx, r)
  local _, place = place_in_line(r, party)
  if spare >= 1 or place and place.lapses then
    return true
  end
  offers.join_line(r, party)
  r.state.full_at = ctx.now
  return false, again
end

-- Offers what the call has freed, and writes every resource that it has read.
function offers.save_resources(ctx)
  for _, r in pairs(ctx.resources or {}) do
    if r then
      offers.offer(ctx, r)
      resources.save(ctx, r)
    end
  end
end

return offers
