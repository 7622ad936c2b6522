-- The way of a queued task that has keys or resources. It has three stages, each with strands of its own:
-- its `ordered_by` key, its `unique_by` key, and its resources.
local keys = require('call.keys')
local tasks = require('records.task')
local tenants = require('records.tenant')
local asking = require('flow.asking')
local locks = require('flow.locks')
local needs = require('flow.needs')
local serving = require('flow.serving')
local strands = require('flow.strands')

local call = redis.call

local route = {}

function route.is_needed(task)
  return task.flow or string.find(task.lane, '[^!]', 2)
end

local function is_for_resources(s)
  return string.find(s.name, '^%A')
end

local function strand_of(ctx, t, task)
  local id = locks.id_of(task, task.stage)
  return strands.load(ctx, t, id and locks.load(ctx, id).name or needs.name_for(task))
end

route.strand_of = strand_of

-- Queues the task at the first stage that it has not passed, in the order of its `seq`.
function route.enter(ctx, t, task)
  local lock, taken = nil, {}
  task.stage = tasks.AT_RESOURCES
  for stage = tasks.AT_ORDER, tasks.AT_UNIQUE do
    local id = not lock and locks.id_of(task, stage)
    local wanted = id and locks.load(ctx, id)
    if wanted and wanted.state.owner and wanted.state.owner ~= task.ref then
      lock, task.stage = wanted, stage
    else
      taken[#taken + 1] = wanted or nil
    end
  end
  tasks.save(ctx, task, tasks.QUEUED) -- A new task gets its ref here.
  for _, own in ipairs(taken) do
    own.state.owner = task.ref
  end
  local s = strand_of(ctx, t, task)
  strands.add(ctx, s, task)
  if lock then
    locks.add_strand(lock, s)
  elseif not s.state.lane then
    needs.arrive(ctx, s)
  end
end

local function close_if_empty(ctx, s)
  if s.state.size == 0 then
    if is_for_resources(s) then
      needs.leave(ctx, s)
    end
    s.state.lane, s.state.since = false, nil
  end
end

-- Takes a queued task out of its strand. It keeps its keys. `meanwhile` may put it back, and its strand
-- then keeps its place.
function route.remove(ctx, t, task, meanwhile)
  local s = strand_of(ctx, t, task)
  strands.remove(ctx, s, task)
  if meanwhile then
    meanwhile()
  end
  close_if_empty(ctx, s)
end

-- Gives nothing if Redis has evicted the task.
function route.take(ctx, s, from_back)
  local task = strands.take(ctx, s, from_back)
  close_if_empty(ctx, s)
  return task
end

-- Frees the keys with these ids. `keeps_merging` is for a task that goes on waiting.
function route.free_keys(ctx, ids, ref, keeps_merging)
  for _, id in ipairs(ids) do
    if not keeps_merging then
      locks.stop_merging(locks.load(ctx, id), ref)
    end
    local task = locks.release(ctx, id, ref)
    if task then
      route.enter(ctx, tenants.owner_of(ctx, task), task)
    end
  end
end

-- For a task that has ended for good, and is in no strand.
function route.leave(ctx, task)
  if task.flow and task.ref then
    route.free_keys(ctx, locks.ids_of(task), task.ref)
  end
end

-- For a task that has started, and holds its resources. The next of its strand has to find room anew.
function route.note_start(ctx, t, task)
  local s = strands.load(ctx, t, needs.name_for(task))
  if s.state.size > 0 then
    needs.leave(ctx, s)
    needs.arrive(ctx, s, true)
  end
  for _, id in ipairs(locks.ids_of(task)) do
    local lock = locks.load(ctx, id)
    locks.stop_merging(lock, task.ref)
    locks.set_running(lock, true)
  end
end

-- For a task that has left its lease, and will wait again.
function route.note_return(ctx, task)
  for _, id in ipairs(locks.ids_of(task)) do
    local lock = locks.load(ctx, id)
    if lock.state.owner == task.ref then
      lock.state.was_put_off = true
      locks.set_running(lock, false)
    end
  end
end

local function review_key(ctx, s)
  local id = locks.id_for_strand(s)
  local lock = locks.load(ctx, id)
  local ref = lock.state.owner
  local owner = ref and tasks.load(ctx, ref)
  locks.add_strand(lock, s)
  local has_no_lease = owner and owner.state == tasks.RUNNING and tenants.owner_of(ctx, owner).running == 0
  if not owner or owner.state > tasks.RUNNING or has_no_lease then
    route.free_keys(ctx, { id }, ref)
  end
end

-- Checks up to `most` of the tenant's waiting strands in each lane. It frees those that wait for
-- something which Redis has evicted, and gives the others the tenant's weight as it is now.
function route.review(ctx, t, most)
  local waiting = {}
  for name in pairs(t.lanes) do
    waiting[#waiting + 1] = tenants.is_lane_of_strands(name) and not tenants.line_of(name) and name or nil
  end
  for _, name in ipairs(waiting) do
    local entries = call('ZRANDMEMBER', keys.lane(t.q.key, t.id, name), most) or {}
    for i = 1, math.max(1, #entries) do
      local s = t.lanes[name] and ctx.budget > 0 and strands.of_entry(ctx, t, name, entries[i])
      if s and is_for_resources(s) then
        local review = ctx.keys.shard and asking.remind or needs.review
        review(ctx, s)
      elseif s then
        review_key(ctx, s)
      end
    end
  end
end

-- Writes the copies, keys and strands that the call has changed. The tenants have to be placed afterwards.
function route.save_all(ctx)
  if ctx.resources then
    serving.finish(ctx)
  end
  if ctx.locks then
    locks.save_all(ctx)
  end
  if ctx.strands then
    strands.save_all(ctx)
  end
end

return route
