-- Walks a queue's queued tasks: tenant by tenant, row by row (`reading/lines.lua`), and member by member.
-- A row's list and its first strands are merged by arrival. Further strands follow in blocks.
--
-- The path is where the walk stands, with a word for each level. A word of '' is that level's start. Each
-- function returns true if it came to its end, and otherwise leaves the path where it stopped.
local keys = require('call.keys')
local packing = require('call.packing')
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local lanes = require('life.lanes')
local lines = require('reading.lines')
local search = require('reading.search')

local call, format = redis.call, string.format

-- The last three are of one block: the last task that was taken from its strands, and from its list.
local SCAN, TENANT, ROW, RANK, MEMBER, MEMBER_ROW, BLOCK, SEQ, INDEX, ELEMENT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local STRANDS_A_BLOCK, CHUNK = 16, 32

local walking = {}

local function move(path, level, word)
  if path[level] ~= word then
    path[level] = word
    for deeper = level + 1, ELEMENT do
      path[deeper] = ''
    end
  end
end

local function next_in_list(path, key)
  local due, seq, deadline, ref = string.match(path[ELEMENT], '^(%d+),(%d+),(%d+),(.*)$')
  local from, found = 0, {}
  if ref then
    local last = { due = tonumber(due), seq = tonumber(seq), deadline = tonumber(deadline), ref = ref }
    local index, is_there = lines.index_in(key, last, tonumber(path[INDEX]))
    from = is_there and index + 1 or index
  end
  for at, element in ipairs(call('LRANGE', key, from, from + CHUNK - 1)) do
    local one = { index = from + at - 1 }
    one.due, one.seq, one.deadline, one.ref = packing.unpack(lanes.ELEMENT, element)
    found[at] = one
  end
  return found
end

local function next_in_strands(ctx, path, block)
  local after, found = tonumber(path[SEQ]) or -1, {}
  for _, s in ipairs(block) do
    if s.state.size > 0 and s.state.seq > after then
      found[#found + 1] = { seq = s.state.seq, ref = s.state.ref }
    end
    local behind = s.state.size > 1 and call('ZRANGEBYSCORE', keys.strand(ctx, s.id), format('(%d', after),
      '+inf', 'WITHSCORES', 'LIMIT', 0, CHUNK) or {}
    for at = 1, #behind, 2 do
      found[#found + 1] = { seq = tonumber(behind[at + 1]), ref = behind[at] }
    end
  end
  table.sort(found, function(a, b)
    return a.seq < b.seq
  end)
  ctx.budget = ctx.budget - #found / 16
  return found
end

local function visit(ctx, s, row, state, one)
  local path, task = s.path, tasks.load(ctx, one.ref)
  if one.index then
    path[INDEX], path[ELEMENT] = format('%d', one.index), format('%d,%d,%d,', one.due, one.seq, one.deadline)
    path[ELEMENT] = path[ELEMENT] .. one.ref
  else
    path[SEQ] = format('%d', one.seq)
  end
  -- A task that has left a list may have left a gap there.
  local is_here = task and task.state == tasks.QUEUED and task.seq == one.seq
  if is_here and (not one.index or task.lane == row.list) then
    search.add(s, state, task, table.concat(path, ' '))
  end
end

local function walk_block(ctx, s, row, state, list_key, block)
  while true do
    local listed = list_key and next_in_list(s.path, list_key) or {}
    local stranded = next_in_strands(ctx, s.path, block)
    local i, j = 1, 1
    while i <= CHUNK and j <= CHUNK do
      local from_list, from_strand = listed[i], stranded[j]
      if not (from_list or from_strand) then
        return true
      elseif search.is_done(ctx, s) then
        return false
      elseif from_list and (not from_strand or from_list.seq < from_strand.seq) then
        visit(ctx, s, row, state, from_list)
        i = i + 1
      else
        visit(ctx, s, row, state, from_strand)
        j = j + 1
      end
    end
  end
end

local function walk_row(ctx, s, holder, row, state)
  local number = tonumber(s.path[BLOCK]) or 0
  repeat
    move(s.path, BLOCK, format('%d', number))
    local from = number * STRANDS_A_BLOCK
    local entries = row.strands
      and call('ZRANGE', lines.key_of(holder, row.strands), from, from + STRANDS_A_BLOCK - 1) or {}
    local list_key = number == 0 and row.list and lines.key_of(holder, row.list)
    if search.is_done(ctx, s)
      or not walk_block(ctx, s, row, state, list_key, lines.strands_at(ctx, holder, entries)) then
      return false
    end
    number = number + 1
  until #entries < STRANDS_A_BLOCK
  return true
end

-- The holder's rows from the one that the path has at this level.
local function rows_from(ctx, path, level, holder)
  local order, name = string.match(path[level], '^(%d+),(.*)$')
  local found = {}
  for _, row in ipairs(lines.rows(ctx, holder)) do
    row.word = row.name == name and path[level] or format('%d,%s', row.order, row.name)
    if row.name == name then
      found = { row }
    elseif row.order >= (tonumber(order) or 0) then
      found[#found + 1] = row
    end
  end
  return found
end

local function walk_members(ctx, s, t, lane, state)
  local path, key = s.path, lines.members_key(t, lane)
  -- A member that the walk has begun is finished, though its turn may have moved since.
  local rank, name = tonumber(path[RANK]) or 0, path[MEMBER] ~= '' and path[MEMBER]
  name = name or call('ZRANGE', key, rank, rank)[1]
  while name do
    move(path, RANK, format('%d', rank))
    move(path, MEMBER, name)
    if search.is_done(ctx, s) then
      return false
    end
    local m = member_records.peek(ctx, t, name)
    for _, row in ipairs(rows_from(ctx, path, MEMBER_ROW, m)) do
      move(path, MEMBER_ROW, row.word)
      if not walk_row(ctx, s, m, row, state) then
        return false
      end
    end
    rank = rank + 1
    name = call('ZRANGE', key, rank, rank)[1]
  end
  return true
end

local function walk_tenant(ctx, s, q, id)
  move(s.path, TENANT, id)
  if search.is_done(ctx, s) then
    return false
  end
  local t = tenants.peek(ctx, q, id)
  for _, row in ipairs(rows_from(ctx, s.path, ROW, t)) do
    local state = lines.state_in(ctx, t, row.name)
    move(s.path, ROW, row.word)
    if (s.state or state) == state then
      local is_at_end = row.members and walk_members(ctx, s, t, row.members, state)
        or not row.members and walk_row(ctx, s, t, row, state)
      if not is_at_end then
        return false
      end
    end
  end
  return true
end

-- One bucket of the hash at a time, so that the same cursor gives the same tenants.
local function walk_tenants(ctx, s, q)
  local cursor = s.path[SCAN] ~= '' and s.path[SCAN] or '0'
  repeat
    move(s.path, SCAN, cursor)
    local page, ids = call('HSCAN', q.key, cursor, 'COUNT', '1'), {}
    for at = 1, #page[2], 2 do
      ids[#ids + 1] = page[2][at] ~= queues.FIELD and page[2][at] >= s.path[TENANT] and page[2][at] or nil
    end
    table.sort(ids)
    for _, id in ipairs(ids) do
      if not walk_tenant(ctx, s, q, id) then
        return false
      end
    end
    cursor = page[1]
  until cursor == '0'
  return true
end

-- Returns the place to go on from, or nil at the end.
function walking.walk(ctx, s, q)
  s.path = {}
  for word in string.gmatch(s.place .. string.rep(' ', ELEMENT), '(%S*) ') do
    s.path[#s.path + 1] = #s.path < ELEMENT and word or nil
  end
  local is_at_end = s.tenant and walk_tenant(ctx, s, q, s.tenant) or not s.tenant and walk_tenants(ctx, s, q)
  return not is_at_end and table.concat(s.path, ' ') or nil
end

return walking
