-- Which tenant of a queue starts a task next: the one with the least rank that is not at its share.
--
-- Rank alone cannot protect the pool, since nobody knows how long a task is until it has run. So among
-- the tenants that could use the slot, one that already has its weight's share of their slots, counting
-- this one, is set aside until one of its tasks ends or the others have caught up. Somebody is always
-- below the mean, so no slot idles for this.
--
-- On a Cluster, `ctx.view` has the tenants of the other shards (`scripts/fetch_shard.lua`).
local keys = require('call.keys')
local util = require('call.util')
local tenants = require('records.tenant')
local clock = require('fairness.clock')
local index = require('fairness.index')

local call = redis.call

local ROUNDING = 1 - 1e-9
local NO_LINES, NOBODY = {}, { weight = 0, running = 0, bystanders = 0, bystander_weight = 0 }
-- On a Cluster a backlogged tenant may lead by this much of a slot's time, so that a worker need not go to
-- another shard after each brief task. Any tenant may lead by what tells newcomers apart.
local BACKLOG_LEAD_NS, LEAST_LEAD = 25000000, 1000

local choosing = {}

local function head_of(ctx, q, line)
  local key = keys.ready(q.key, line)
  while ctx.budget > 0 do
    local id = call('ZRANGE', key, '0', '0')[1]
    if not id then
      return nil
    end
    local t = tenants.peek(ctx, q, id)
    local account = line ~= '' and t.extra.lines and t.extra.lines[line]
    if not t.is_at_share and (line == '' and t.is_in_main_line or account and account.is_member) then
      return t
    end
    call('ZREM', key, id) -- Redis has evicted the record.
    ctx.budget = ctx.budget - 1
  end
end

function choosing.head(ctx, q)
  return q.main_line.count > 0 and head_of(ctx, q, '') or nil
end

local function survey_line(ctx, q, line, totals, survey)
  local t = head_of(ctx, q, line)
  survey.weight, survey.running = survey.weight + totals.weight, survey.running + totals.running
  if t then
    survey.least_used = math.min(survey.least_used or math.huge, t.used)
    survey.best = survey.best and clock.rank(survey.best) < clock.rank(t) and survey.best or t
  end
end

-- Looks at the head of every line that is open to this worker. The caller may know the main line's.
local function survey_lines(ctx, q, worker, main_head)
  local main = q.main_line
  local best = main_head or main.count > 0 and head_of(ctx, q, '') or nil
  local survey = {
    best = best, least_used = best and best.used, weight = main.weight, running = main.running,
  }
  for line, totals in pairs(q.extra.lines or NO_LINES) do
    if worker.suspects > 0 and string.sub(line, 1, 1) == '!' then
      q.has_work_for_others = true
    else
      survey_line(ctx, q, line, totals, survey)
    end
  end
  return survey
end

choosing.survey = survey_lines

-- A bystander counts with one slot at most. Its others may not be free for hours, and a share that
-- counted them could be all the slots that are left.
local function slots_per_weight(q, survey, others)
  local slots, weight = survey.running + others.running + 1, survey.weight + others.weight
  if weight <= 0 then
    return math.huge
  end
  return math.max(slots / weight,
    (slots + q.bystanders + others.bystanders) / (weight + q.bystander_weight + others.bystander_weight))
end

local function set_at_share(ctx, t, is_at_share)
  tenants.touch(t).is_at_share = is_at_share
  index.place(ctx, t)
  ctx.budget = ctx.budget - 1
end

-- Brings back the tenant that was set aside with least, if it is below the share now or nobody else can
-- start. Returns true if so.
local function bring_back(ctx, q, share, has_choice)
  local key = keys.of_queue(q.key, 'at-share')
  local id, held = util.first(key)
  if not id then
    q.at_share = 0
  elseif held < share * ROUNDING or not has_choice then
    local t = tenants.peek(ctx, q, id)
    call('ZREM', key, id)
    t.may_pass_share = not has_choice
    set_at_share(ctx, t, false)
    return true
  end
end

-- Gives nothing if a tenant of another shard is to go first.
local function choose(ctx, q, t, least_used)
  local view = ctx.view
  if not view then
    clock.move_to(q, least_used)
  elseif view.limit then
    local lead = (q.extra.base or 0) + clock.rank(t) - view.limit
    if lead > LEAST_LEAD + (t.queued > 1 and BACKLOG_LEAD_NS / t.weight or 0) then
      return nil
    end
  end
  return tenants.touch(t)
end

-- Gives nothing if no tenant can start a task on this worker.
function choosing.next_tenant(ctx, q, worker)
  -- With one line and nobody set aside, a head that runs nothing is below any share.
  local head = not q.extra.lines and q.at_share == 0 and q.main_line.count > 0 and head_of(ctx, q, '')
  if head and head.running == 0 then
    return choose(ctx, q, head, head.used)
  end
  local others = ctx.view and not ctx.view.insists and ctx.view.queues[q.name] or NOBODY
  while ctx.budget > 0 do
    local survey = survey_lines(ctx, q, worker, head)
    head = nil
    local t = survey.best
    local share = slots_per_weight(q, survey, others)
    if not (q.at_share > 0 and bring_back(ctx, q, share, t ~= nil or others.weight > 0)) then
      if not t then
        return nil
      elseif t.running / t.weight < share * ROUNDING or t.may_pass_share or q.rules.by_cost then
        t.may_pass_share = false
        return choose(ctx, q, t, survey.least_used)
      end
      set_at_share(ctx, t, true)
    end
  end
end

return choosing
