-- On a Cluster, a strand's copies are on other shards (`resources/visitors.lua`). So a strand stays ready
-- until it is chosen. The fetch then gives its worker a request, and the worker comes back with an answer:
--   strand, ref, turn, place   from the request
--   hold                if it got every copy: holder, copies, and `cap`, the longest pushback that they allow
--   at, is_held         the copy that the strand, or its next task, now waits at
--   is_unheard          that copy's shard could not be reached
--   misses              see `flow/needs.lua`
--
-- `turn` in a strand's record is when it last had news of an offer. An answer to an older request does not
-- make it wait, since the news that would end that wait may have come already.
local rules = require('call.rules')
local mail = require('records.mail')
local tenants = require('records.tenant')
local clock = require('fairness.clock')
local member_choice = require('fairness.member_choice')
local needs = require('flow.needs')
local strands = require('flow.strands')

-- About what a request in vain costs a worker's slot. Unbilled, a tenant with very many would go on asking.
-- A queue that charges by cost has no measure of time, so there it is a part of the median task.
local ASKING_US, ASKINGS_A_TASK, UNIT_COST_US = 2000, 16, 1000000

local asking = {}

local function request_of(ctx, s)
  local state = s.state
  return {
    strand = s.id, tenant = s.t.id, queue = s.t.q.name, weight = s.t.weight, place = needs.place_of(ctx, s),
    tokens = state.tokens, ref = state.ref, turn = state.turn or 0,
    misses = (state.misses or 0) + (state.is_offered and 1 or 0),
  }
end

-- Returns true if the strand needs no copy that the caller's policy has. Otherwise the call gets a `request`.
function asking.try(ctx, s)
  local copies = {}
  for _, name in ipairs(needs.names_in(s.name)) do
    copies[#copies + 1] = rules.field(ctx, 'r:' .. string.match(name, '^[^=]*')) and name or nil
  end
  if copies[1] then
    ctx.request = request_of(ctx, s)
    ctx.request.copies = copies
    -- Its next task can wait in line at once, unless that one's place depends on what its member is billed.
    ctx.request.next_place = s.state.size > 1 and not s.t.extra.has_team and needs.new_place(ctx, s) or nil
  end
  return not copies[1]
end

-- Has the copy that the strand waits at told so again, with the tenant's weight as it is now.
function asking.remind(ctx, s)
  local request = request_of(ctx, s)
  local tokens = request.tokens and request.tokens[string.match(s.state.at, '^[^=]*')] or 0
  mail.post(ctx, string.format('wait %s %s %.14g %d %.14g %d', s.state.at, s.id, request.weight,
    request.place, tokens, request.misses))
end

local function can_start(ctx, s)
  return s.state.size > 0 and tenants.can_start(s.t) and not s.t.q.is_paused
    and not (s.m and member_choice.is_capped(ctx, s.m))
end

-- Whether this worker may start the strand's front under the answer's hold.
function asking.fits(ctx, s, answer, worker)
  return answer.hold and can_start(ctx, s) and not (worker.suspects > 0 and string.sub(s.name, 2, 2) == '!')
end

-- After the task has started, if the answer has a hold.
function asking.take_answer(ctx, s, answer)
  local state, q = s.state, s.t.q
  if not answer.hold then
    clock.bill(s.t, q.rules.by_cost and (q.median_us > 0 and q.median_us or UNIT_COST_US) / ASKINGS_A_TASK
      or ASKING_US)
  end
  if answer.at and state.size > 0 and (state.turn or 0) == answer.turn then
    state.at, state.place, state.is_offered = answer.at, answer.place, nil
    state.misses = answer.misses > 0 and answer.misses or nil
    strands.place(s, answer.is_held and needs.HELD or needs.WAITING)
    if answer.is_unheard then
      asking.remind(ctx, s)
    end
  end
end

-- For a letter from a copy. Returns true unless it has an offer that the strand cannot use.
function asking.hear(ctx, s, copy, news)
  local state, is_offer = s.state, news == 'go' or news == 'first'
  if state.lane == needs.HELD and state.at == copy and news ~= 'held' then
    state.since = ctx.now -- The time for which it was held is not lateness.
  end
  if is_offer and state.size > 0 then
    state.at, state.turn, state.is_offered = nil, ctx.now_us % 1e12, true
    needs.place_as_ready(s, news == 'first')
  elseif state.at == copy then
    strands.place(s, news == 'held' and needs.HELD or needs.WAITING)
  end
  return not is_offer or can_start(ctx, s)
end

return asking
