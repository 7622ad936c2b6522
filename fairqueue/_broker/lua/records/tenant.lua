-- A tenant's record in one queue. It exists while the tenant has work there, a debt or a shed level.
-- A call reads it once, and `life/commit.lua` writes it once.
local packing = require('call.packing')
local rules = require('call.rules')
local lane_records = require('records.lane')
local memory = require('records.memory')
local queues = require('records.queue')
local tasks = require('records.task')

local call, pack, unpack, sub, max = redis.call, packing.pack, packing.unpack, string.sub, math.max

-- The front and a lane's size are all that `life/appending.lua` reads or changes.
local FRONT = '<ddddddd'
local FORMAT = FRONT .. string.rep('d', 17) .. 'BBBBBBs'
-- Where the last of those, `extra`, starts. The lanes follow it.
local EXTRA_AT = 24 * 8 + 6 + 1
local BUMPED_LIST, BUMPED_STRANDS = tasks.BUMPED, tasks.BUMPED .. '*'

-- `MEMBERS` and `HELD_MEMBERS` are the lanes that `fairness/members.lua` keeps.
local tenants = { UNLISTED = -1, MEMBERS = 'members', HELD_MEMBERS = 'h:member' }

local function blank(q, id)
  return {
    -- Its tasks. `staged` ones are in a group that is not admitted yet. `bytes` is for all but `running`.
    queued = 0, scheduled = 0, staged = 0, unreported = 0, running = 0, bytes = 0, gaps = 0,
    lanes = {},
    -- Nanoseconds run over its weight, in the queue's `epoch`; and about how long its next task takes.
    used = 0, weight = 0, epoch = q.epoch, estimate_us = 0,
    -- Why it cannot start a task: a deferred rate, a pause, its `max_running`, or its share of the slots.
    held_until = 0, is_paused = false, is_capped = false, is_at_share = false,
    -- Its tasks' age counts from no earlier than `since`. Its leases end by `leased_until` unless renewed.
    since = 0, leased_until = 0,
    -- What `fairness/index.lua` last put in the queue's sorted sets and sums for it.
    listed_rank = tenants.UNLISTED, listed_share = 0, listed_oldest = 0, listed_expiry = 0,
    listed_timer = 0, listed_debt = 0, listed_held = 0, listed_weight = 0, listed_running = 0,
    bystander_weight = 0, is_in_main_line = false, is_waiting = false, is_active = false,
    -- Fields that few tenants have, stored as JSON. A new one needs no migration.
    --   lines        for each line but the main one: its `rank` there
    --   debounce, pushback   how many of its scheduled tasks wait for each
    --   left_unpaid  what it added to the queue's `unpaid` when its work ran out
    --   inherited    on a Cluster, the debt that it took over (`fairness/following.lua`)
    --   alert_age, listed_alert   its own, or -1 for never; and the one that it is indexed by
    --   has_team     its members have records (`records/member.lua`)
    --   claims, is_in_headroom    see `fairness/claims.lua`
    --   shed, shed_at, shed_until, listed_shed, above, started_at, gap   see `limits/shedding.lua`
    extra = {},

    id = id, stored = false,
  }
end

local function parse(t, stored)
  local paused, capped, at_share, in_main_line, waiting, active, extra, at
  t.queued, t.scheduled, t.staged, t.unreported, t.gaps, t.bytes, t.listed_held,
    t.running, t.used, t.weight, t.epoch, t.estimate_us, t.held_until, t.since, t.leased_until,
    t.listed_rank, t.listed_share, t.listed_oldest, t.listed_expiry,
    t.listed_timer, t.listed_debt, t.listed_weight, t.listed_running, t.bystander_weight,
    paused, capped, at_share, in_main_line, waiting, active, extra, at = unpack(FORMAT, stored)
  t.is_paused, t.is_capped, t.is_at_share = paused == 1, capped == 1, at_share == 1
  t.is_in_main_line, t.is_waiting, t.is_active = in_main_line == 1, waiting == 1, active == 1
  t.stored = stored
  if extra ~= '' then
    t.extra = cjson.decode(extra)
  end
  lane_records.parse_into(t.lanes, stored, at)
end

function tenants.pack(t)
  local packed = pack(FORMAT,
    t.queued, t.scheduled, t.staged, t.unreported, t.gaps, t.bytes, t.listed_held,
    t.running, t.used, t.weight, t.epoch, t.estimate_us, t.held_until, t.since, t.leased_until,
    t.listed_rank, t.listed_share, t.listed_oldest, t.listed_expiry,
    t.listed_timer, t.listed_debt, t.listed_weight, t.listed_running, t.bystander_weight,
    t.is_paused and 1 or 0, t.is_capped and 1 or 0, t.is_at_share and 1 or 0,
    t.is_in_main_line and 1 or 0, t.is_waiting and 1 or 0, t.is_active and 1 or 0,
    next(t.extra) and cjson.encode(t.extra) or '')
  return lane_records.append_to(packed, t.lanes)
end

-- A stored record with one more task of this size at the back of a lane, and the tasks that the tenant
-- then holds at most. Nil if that lane is empty or the tenant is held, since an index would then change.
function tenants.with_one_more(stored, lane, size)
  local queued, scheduled, staged, unreported, gaps, bytes, held, rest_at = unpack(FRONT, stored)
  local _, at = unpack('<s', stored, EXTRA_AT)
  local rest = held == 0 and lane_records.with_one_more(stored, rest_at, at, lane)
  if rest then
    return pack(FRONT, queued + 1, scheduled, staged, unreported, gaps, bytes + size, held) .. rest,
      queued + 1 + scheduled + staged + unreported + gaps
  end
end

function tenants.settings(ctx, t)
  if not t.settings then
    t.settings = rules.of_tenant(ctx, t.id)
  end
  return t.settings
end

-- Takes off the tenant's virtual time what the last rebase took off the queue's clock.
function tenants.move_to_epoch(t)
  local q = t.q
  t.epoch, t.used = q.epoch, max(0, t.used - (q.extra.shift or 0))
end

-- The tenant, only to be looked at.
function tenants.peek(ctx, q, id)
  local t = q.tenants[id]
  if t then
    return t
  end
  local stored = q.read_ahead
  if id ~= q.read_ahead_id then
    stored = call('HGET', q.key, id)
  end
  t = memory.take(q.shelf, id, stored)
  if not t then
    t, ctx.budget = blank(q, id), ctx.budget - 2
    if stored then
      parse(t, stored)
    end
  end
  -- These last for one call.
  t.q, t.settings, t.is_changed, t.is_placed, t.may_pass_share = q, false, false, true, false
  t.among, t.team = q, false
  if t.epoch ~= q.epoch then
    tenants.move_to_epoch(t)
  elseif not stored and ctx.rules then
    local settings = tenants.settings(ctx, t)
    t.weight, t.is_paused, t.extra.alert_age = settings.weight, settings.paused or false, settings.alert_age
  end
  q.tenants[id] = t
  ctx.budget = ctx.budget - 3
  return t
end

-- Has the tenant indexed again, and written at the end of the call.
function tenants.touch(t)
  t.is_placed = false
  if not t.is_changed then
    local changed = t.q.changed
    t.is_changed, changed[#changed + 1] = true, t
  end
  return t
end

local peek, touch = tenants.peek, tenants.touch

-- The tenant, to be changed.
function tenants.load(ctx, q, id)
  return touch(q.tenants[id] or peek(ctx, q, id))
end

-- The same for the owner of a task, a lease or a demand, which names its `queue` and `tenant`.
function tenants.owner_of(ctx, named)
  local id = named.tenant
  local q = ctx.queues[named.queue] or queues.load(ctx, named.queue, id)
  return touch(q.tenants[id] or peek(ctx, q, id))
end

-- Moves a count of the tenant and of its queue together. The floor matters only after Redis has
-- evicted a key.
function tenants.adjust(t, figure, by)
  local q = t.q
  local own, total = t[figure] + by, q[figure] + by
  t[figure], q[figure], t.is_placed = own > 0 and own or 0, total > 0 and total or 0, false
end

-- The line that a lane's tasks start in: '!' for suspects, else ''. Nil if they have to wait.
function tenants.line_of(lane)
  local second = sub(lane, 2, 2)
  if second ~= ':' then
    return second == '!' and second or ''
  end
end

function tenants.is_held_lane(lane)
  return sub(lane, 1, 2) == 'h:'
end

function tenants.is_lane_of_strands(lane)
  return #lane > 1 and (sub(lane, -1) == '*' or sub(lane, 2, 2) == ':' and lane ~= tenants.HELD_MEMBERS)
end

function tenants.is_lane_of_members(lane)
  return lane == tenants.MEMBERS or lane == tenants.HELD_MEMBERS
end

-- Whether a tenant or a member has a bumped task that can start, in one of its own lanes.
function tenants.has_bumped(holder)
  return holder.lanes[BUMPED_LIST] or holder.lanes[BUMPED_STRANDS]
end

function tenants.is_idle(t)
  return t.queued + t.scheduled + t.staged + t.unreported + t.running == 0
end

function tenants.can_start(t)
  return not (t.is_paused or t.is_capped or t.held_until > 0)
end

return tenants
