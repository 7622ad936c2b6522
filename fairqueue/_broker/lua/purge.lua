-- Revokes some of the waiting tasks of a queue, or of one tenant in it.
-- Arguments: queue; tenant or ''; the cursors that the last call returned, at first all '0'.
-- Returns {how many it revoked, then the cursors over batches, tenants and the schedule}.
-- A cursor is '' when its pass is complete.
--@include batches

write_even_if_full()
local q = load_queue(take())
local tenant, batches_at, tenants_at, schedule_at = take(), take(), take(), take()

local function revoke(t, lane, task)
  local batch = task.item and batch_of(task.item)
  if batch then
    batch.state.cancelled = true
  end
  drop(t, lane, task, 'revoked')
end

local batches_next = batches_at
if batches_at ~= '' then
  local page, owner = call('ZSCAN', BATCHES, batches_at, 'COUNT', 20), q.name .. ' ' .. tenant
  for i = 1, #page[2], 2 do
    local arrival = call('LINDEX', batch_key(page[2][i]) .. ':arrivals', 0) or ''
    local batch = match(arrival, tenant == '' and '^%S+ ' or '^%S+ %S+') == owner and load_batch(page[2][i])
    if batch then
      batch.state.cancelled = true
    end
  end
  batches_next = page[1] ~= '0' and page[1] or ''
elseif tenants_at ~= '' then
  local page = tenant ~= '' and { '0', { tenant } }
    or call('HSCAN', q.key .. ':tenants', tenants_at, 'COUNT', 20)
  for i = 1, #page[2], 2 do
    local t = budget > 0 and load_tenant(q, page[2][i])
    while budget > 0 and next(t.state.lanes) do
      local lane = next(t.state.lanes)
      local task = pop(t, lane, 'LPOP')
      if task then
        revoke(t, lane, task)
      end
    end
  end
  tenants_at = budget <= 0 and tenants_at or page[1] ~= '0' and page[1] or ''
elseif schedule_at ~= '' then
  local pattern = tenant ~= '' and '????????????? ' .. q.name .. ' ' .. tenant .. ' *' or '*'
  local page = call('ZSCAN', q.key .. ':scheduled', schedule_at, 'MATCH', pattern, 'COUNT', 50)
  for i = 1, #page[2], 2 do
    if call('ZSCORE', q.key .. ':scheduled', page[2][i]) then
      revoke(unschedule(q, page[2][i]))
    end
  end
  schedule_at = page[1] ~= '0' and page[1] or ''
  q.state.next_due = select(2, first(q.key .. ':scheduled'))
end

-- A cancelled batch gives up its tasks in steps, so the pass over batches stays until it has.
if save_batches() then
  batches_next = batches_at ~= '' and batches_at or '0'
end
save_all()
return { q.counts.revoked or 0, batches_next, tenants_at, schedule_at }
