-- Every key's name. docs/reference/redis.md says what each holds, and for how long.
--
-- Keys under `shared` have the same name and form in layout 1, so both releases can use them during
-- an upgrade. `names.py` has the few that Python reads by itself.
local keys = {}

-- By the name of `meta`. A server has one for each prefix and shard that it holds.
local opened = {}

-- The keys that there is one of.
function keys.open(meta)
  if not opened[meta] then
    local shared = string.sub(meta, 1, -#'meta' - 1)
    local own = shared .. '2:'
    opened[meta] = {
      meta = meta, shared = shared, own = own,
      -- The number of the shard, on a Cluster.
      shard = tonumber(string.match(meta, '{fq%-(%d+)%-%d+}:meta$') or '') or false,
      mail = own .. 'mail',
      move = own .. 'move',
      journal = own .. 'journal',
      moved_keys = own .. 'moved-keys',
      overrides = shared .. 'overrides',
      paused = shared .. 'paused',
      workers = shared .. 'workers',
      dead = shared .. 'dead',
      dead_times = shared .. 'dead-times',
      tasks = own .. 'tasks',
      payloads = own .. 'payloads',
      revoked = own .. 'revoked',
      senders = own .. 'senders',
      queues = own .. 'queues',
      busy = own .. 'busy',
      reporting = own .. 'reporting',
      lease_times = own .. 'lease-times',
      strands = own .. 'strands',
      locks = own .. 'locks',
      resource_timers = own .. 'resource-timers',
      resource_overrides = own .. 'resource-overrides',
      ledgers = own .. 'ledgers',
      usage_months = own .. 'usage-months',
      receipts = own .. 'receipts',
      changes = own .. 'changes',
      groups = own .. 'groups',
      subscriptions = own .. 'subscriptions',
      watchers = own .. 'watchers',
      rule_times = own .. 'rule-times',
      rules_by_policy = own .. 'rules-by-policy',
    }
  end
  return opened[meta]
end

function keys.rules(ctx, digest)
  return ctx.keys.own .. 'rules:' .. digest
end

function keys.copies(ctx, task_id)
  return ctx.keys.own .. 'copies:' .. task_id
end

function keys.leases(ctx, worker_id)
  return ctx.keys.own .. 'leases:' .. worker_id
end

function keys.passed_on(ctx, worker_id)
  return ctx.keys.own .. 'passed-on:' .. worker_id
end

-- With no tenant, the set of the month's tenants.
function keys.usage(ctx, month, tenant)
  return string.format('%susage:%d', ctx.keys.own, month) .. (tenant and ':' .. tenant or '')
end

-- `part` is nil, 'demands', 'tasks', 'owners' or 'charges'.
function keys.group(ctx, id, part)
  return ctx.keys.own .. 'g:' .. id .. (part and ':' .. part or '')
end

-- `part` is 'queues', 'ready', 'later' or 'wake'.
function keys.subscription(ctx, id, part)
  return ctx.keys.own .. 'sub:' .. id .. ':' .. part
end

function keys.strand(ctx, id)
  return ctx.keys.own .. 'strand:' .. id
end

-- `name` is a copy's. `part` is nil for its state, or one of the sets and lists that `resources/` describes.
function keys.resource(ctx, name, part)
  return ctx.keys.own .. 'r:' .. name .. (part and ':' .. part or '')
end

function keys.queue(ctx, name)
  return ctx.keys.own .. 'q:' .. name
end

function keys.room(ctx, queue)
  return ctx.keys.own .. 'room:' .. queue
end

-- The keys of a queue whose names have no further part.
keys.QUEUE_PARTS = {
  'counts', 'scheduled', 'oldest', 'expiry', 'timers', 'shed', 'debtors', 'at-share', 'wake', 'reports',
  'report-leases', 'own-oldest', 'late-at', 'slots', 'slot-times', 'history', 'long-history', 'news',
}

function keys.of_queue(queue_key, part)
  return queue_key .. ':' .. part
end

function keys.ready(queue_key, line)
  return queue_key .. ':ready:' .. line
end

function keys.claim(queue_key, claim)
  return queue_key .. ':claim:' .. claim
end

-- `holder` is a tenant, or 'tenant/member'.
function keys.lane(queue_key, holder, lane)
  return queue_key .. ':lane:' .. holder .. ':' .. lane
end

-- Its indexes add ':ranks', ':expiry' and ':debtors'.
function keys.members(queue_key, tenant)
  return queue_key .. ':members:' .. tenant
end

function keys.lent_reports(queue_key, lease)
  return queue_key .. ':reports:' .. lease
end

-- `figure` is 'served', 'busy' or 'refused'.
function keys.recent(queue_key, figure, now)
  return string.format('%s:%s:%d', queue_key, figure, now / 60000)
end

-- `part` is nil, 'items', 'live', 'done', 'then', 'whole' or 'order'.
function keys.run(ctx, id, part)
  return ctx.keys.shared .. 'batch:' .. id .. (part and ':' .. part or '')
end

-- `owner` is 't:' and a tenant, or 'l:' and a limiter's name and key.
function keys.rate(ctx, algorithm, owner)
  return ctx.keys.shared .. 'rate:' .. algorithm .. ':' .. owner
end

function keys.quota(ctx, period, tenant)
  return ctx.keys.shared .. 'quota:' .. period .. ':' .. tenant
end

function keys.quota_parts(ctx, period, tenant)
  return ctx.keys.own .. 'quota-parts:' .. period .. ':' .. tenant
end

function keys.deferred(ctx, tenant)
  return ctx.keys.shared .. 'deferred:' .. tenant
end

function keys.retries(ctx, task_name)
  return ctx.keys.shared .. 'retries:' .. task_name
end

function keys.limiter_reply(ctx, sender)
  return ctx.keys.shared .. 'limiter:' .. sender
end

function keys.inbox(ctx, process)
  return ctx.keys.shared .. 'inbox:' .. process
end

-- A Pub/Sub channel. All of a server's databases share those, so its name says which this is.
function keys.trace(ctx, born)
  return ctx.keys.shared .. 'trace:' .. born
end

return keys
