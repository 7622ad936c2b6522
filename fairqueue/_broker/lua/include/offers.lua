-- Who gets a resource's next slot.
-- Parties that found a resource closed stand in its line: queues with a free worker slot, and '*'
-- for all `fq.slot` callers. A freed slot is offered to the party in front, which then leaves the
-- line, so the resource rotates among them. An offer that is not taken lapses.
--@include resources

local CALLERS, OFFER_MS = '*', 1000
local grants_left = 64

local function place_in_line(r, party)
  for position, spot in ipairs(r.state.line) do
    if spot.party == party then
      return position, spot
    end
  end
end

local function join_line(r, party)
  if not place_in_line(r, party) then
    table.insert(r.state.line, { party = party })
  end
end

local function leave_line(r, party)
  local position = place_in_line(r, party)
  if position then
    table.remove(r.state.line, position)
    r.state.patience[party] = nil
  end
end

-- The first caller holds the slot at once, on a short lease until it hears of that.
local function grant_to_caller(r)
  local caller = call('ZPOPMIN', r.key .. ':waiting')[1]
  if caller then
    grants_left = grants_left - 1
    call('ZREM', r.key .. ':alive', caller)
    acquire(r, caller, min(rules.lease, 2 * OFFER_MS))
    local inbox = P .. 'inbox:' .. match(caller, '^(.+)%.')
    call('RPUSH', inbox, caller)
    expire_in(inbox, 10000)
  end
  return caller
end

-- Offers the free slots down the line. Returns how many are left for anyone, and when to look again.
local function offer(r)
  local line, position, offered, lapses = r.state.line, 1, 0, nil
  local room, grows = room_in(r)
  while line[position] do
    local spot = line[position]
    if offered >= room or spot.party == CALLERS and grants_left == 0 then
      spot.lapses, position = nil, position + 1
    elseif spot.party == CALLERS then
      table.remove(line, position)
      if grant_to_caller(r) and call('EXISTS', r.key .. ':waiting') == 1 then
        table.insert(line, spot)
      end
      room, grows = room_in(r)
    elseif spot.lapses and now >= spot.lapses then
      -- Its workers are busy or gone. The next offer lasts longer, so long tasks get their turn.
      r.state.patience[spot.party] = min(rules.lease, 2 * (r.state.patience[spot.party] or OFFER_MS))
      table.remove(line, position)
    else
      if not spot.lapses then
        spot.lapses = now + (r.state.patience[spot.party] or OFFER_MS)
        wake(spot.party)
      end
      position, offered, lapses = position + 1, offered + 1, earlier(lapses, spot.lapses)
    end
  end
  return room - offered, grants_left == 0 and now or earlier(grows, lapses)
end

-- Whether the party may take a slot now. If not, it joins the line and learns when to ask again.
local function may_enter(r, party)
  local spare, again = offer(r)
  local _, spot = place_in_line(r, party)
  if spare >= 1 or spot and spot.lapses then
    return true
  end
  join_line(r, party)
  r.state.full_at = now
  return false, again
end

local function save_resources()
  for _, r in pairs(open_resources) do
    if r then
      offer(r)
      local packed = encode(r.state)
      if packed ~= r.stored then
        call('SET', r.key, packed)
      end
    end
  end
end
