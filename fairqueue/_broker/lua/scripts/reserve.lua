-- One reserving step of a group: it checks and charges some tenants, and holds room for their tasks.
-- Arguments: the group's id; how many steps are done, so that a repeat does nothing; the mode, as for
-- `enqueue`; the queue of its first task; then demands.
-- Returns 'ok', 'gone' if the group has expired, or a refusal.
local keys = require('call.keys')
local member_records = require('records.member')
local tenants = require('records.tenant')
local admission = require('limits.admission')
local refusals = require('limits.refusals')
local commit = require('life.commit')
local groups = require('life.groups')

return function(ctx, args)
  local id, steps, mode = args[1], tonumber(args[2]), args[3]
  local group = groups.load(ctx, id)
  if not groups.keep_open(ctx, group) and (group or steps > 0) then
    return 'gone'
  elseif group and group.state.steps > steps then
    return 'ok'
  end
  local demands = admission.read_demands(args, 5)
  local charges = admission.charges_for(ctx, demands)
  local refused = mode ~= 'started' and admission.find_refusal(ctx, demands, charges, mode == 'whole')
  if refused then
    return refusals.reply(ctx, refused)
  end

  -- On a full Redis this first write fails, and nothing has happened.
  redis.call('ZADD', ctx.keys.groups, ctx.now, id)
  admission.pay(charges)
  for _, demand in ipairs(demands) do
    redis.call('RPUSH', keys.group(ctx, id, 'demands'), groups.pack_demand(ctx, demand))
    tenants.adjust(demand.t, 'staged', demand.tasks)
    tenants.adjust(demand.t, 'bytes', demand.bytes)
    member_records.adjust(ctx, demand.t, demand.member, 'tasks', demand.tasks)
    demand.t.q.produced_at, demand.t.q.producer_policy = ctx.now, ctx.rules.policy
  end
  group = group or groups.create(ctx, id, { phase = 'reserving', queue = args[4], charged_at = ctx.now })
  group.state.steps, group.state.has_demands = steps + 1, true
  groups.note_charges(ctx, group, charges)
  groups.keep_open(ctx, group)
  commit.save_all(ctx)
  return 'ok'
end
