-- Which of a tenant's members starts a task next. They share the tenant's time equally, by the rules of
-- `fairness/clock.lua` and `fairness/newcomers.lua`, with their team in the place of a queue. The tasks that
-- have no member share one account, the team's `own`.
local member_records = require('records.member')
local tasks = require('records.task')
local tenants = require('records.tenant')
local clock = require('fairness.clock')
local newcomers = require('fairness.newcomers')

local call, min, max = redis.call, math.min, math.max

-- How many of the first members are compared by the slots that they hold.
local COMPARED = 4

local BUMPED_RANK = -1

local member_choice = { BUMPED_RANK = BUMPED_RANK }

-- A member with a bumped task goes first, and pays for that with its later turns.
function member_choice.rank(m)
  return m.lanes and tenants.has_bumped(m) and BUMPED_RANK or math.floor(clock.rank(m))
end

function member_choice.is_capped(ctx, m)
  local most = tenants.settings(ctx, m.tenant).member_max_running
  return most and m.running >= most
end

-- The account of a member, or of the tenant's other tasks. Nil if the tenant has no members.
function member_choice.account_of(ctx, t, name)
  if name then
    return member_records.load(ctx, t, name)
  elseif member_records.has_team(t) then
    local team = member_records.team_of(ctx, tenants.touch(t))
    team.own.running = max(0, t.running - team.running)
    return team.own
  end
end

-- The members that can start a task, by rank, up to the `last` position.
function member_choice.first_ready(ctx, t, last)
  local key, found = member_records.team_of(ctx, t).key .. ':ranks', {}
  for _, name in ipairs(t.lanes[tenants.MEMBERS] and call('ZRANGE', key, '0', last) or {}) do
    local m = member_records.peek(ctx, t, name)
    if m.listed_lane == tenants.MEMBERS then
      found[#found + 1] = m
    else
      call('ZREM', key, name) -- Redis has evicted the record.
    end
  end
  return found
end

local function has_own_work(t)
  for name in pairs(t.lanes) do
    if name ~= tenants.MEMBERS and tenants.line_of(name) then
      return true
    end
  end
end

-- Brings the clock up to date without starting a task.
local function advance_clock(ctx, t)
  local team, head = t.team, member_choice.first_ready(ctx, t, '0')[1]
  if head and head.listed_rank == BUMPED_RANK then
    return -- It may not be the one that has used least.
  end
  local least = head and head.used
  least = has_own_work(t) and min(least or math.huge, team.own.used) or least
  if least then
    clock.move_to(team, least)
  elseif not t.is_waiting then
    clock.move_to(team, team.most_used)
    team.unpaid = 0
  end
end

-- For an account that has work to start. One that had to wait for something else, such as a resource, keeps
-- what it is owed up to a few of its tasks.
function member_choice.lift(ctx, account)
  if account.is_active == false then
    advance_clock(ctx, account.tenant)
    local inherited = newcomers.admit(account)
    clock.lift(account)
    account.used, account.is_active = account.used + inherited, true
  else
    account.used = max(account.used, account.among.clock - (account.running + 2) * account.estimate_us)
  end
end

-- The score among the debtors of a member that has no task, or 0 if it can be forgotten.
function member_choice.debt_of_idle(ctx, m)
  if m.is_active then
    advance_clock(ctx, m.tenant)
    newcomers.note_leaver(m)
    m.is_active = false
  end
  return m.used > max(m.among.clock, m.among.lifted) and math.ceil(m.used) or 0
end

-- A time that orders the members of a tenant where they wait for a resource. Nil if it has no members.
function member_choice.turn_of(ctx, t, name)
  local account = member_choice.account_of(ctx, t, name)
  if account then
    member_choice.lift(ctx, account)
    return account.among.born + clock.rank(account) / 1000
  end
end

local function with_own(accounts, own)
  local at = #accounts + 1
  while own and at > 1 and clock.rank(own) <= clock.rank(accounts[at - 1]) do
    at = at - 1
  end
  if own then
    table.insert(accounts, at, own)
  end
  return accounts
end

-- As `fairness/choosing.lua` does for a queue, so that one member's long tasks cannot take all the slots.
local function first_below_share(accounts)
  local slots = 1
  for _, account in ipairs(accounts) do
    slots = slots + account.running
  end
  for _, account in ipairs(accounts) do
    if account.running * #accounts < slots then
      return account
    end
  end
end

local function next_account(ctx, t, own)
  local first = member_choice.first_ready(ctx, t, '0')
  if first[1] and first[1].listed_rank == BUMPED_RANK then
    return first[1]
  end
  local accounts = with_own(first, own)
  local team, best = t.team, accounts[1]
  if not best then
    return nil
  end
  clock.move_to(team, min(best.used, accounts[#accounts].used))
  if best.running > 0 and team.ready + (own and 1 or 0) > 1 and not team.rules.by_cost then
    return first_below_share(with_own(member_choice.first_ready(ctx, t, COMPARED - 1), own))
  end
  return best
end

-- The holder of the lanes to start a task from: a member, or the tenant if it has an `own_lane` to start one
-- from. Nil if there is none, and the tenant has then been changed.
function member_choice.next_holder(ctx, t, own_lane)
  local own = own_lane and member_choice.account_of(ctx, t)
  if own then
    member_choice.lift(ctx, own)
  end
  local best = own and string.sub(own_lane, 1, 1) == tasks.BUMPED and own or next_account(ctx, t, own)
  if not best then
    return nil
  elseif best == own then
    return t
  end
  member_records.touch(best)
  return not member_choice.is_capped(ctx, best) and best or nil
end

-- `took_us` is given when the task has ended.
function member_choice.bill(ctx, t, name, us, took_us)
  local account = member_choice.account_of(ctx, t, name)
  clock.bill(account, us)
  if took_us then
    clock.revise_estimate(account, took_us)
    newcomers.note_task(account.among, took_us)
  end
end

return member_choice
