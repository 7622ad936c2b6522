-- Walks a queue's queued tasks: tenant by tenant, row by row (`reading/lines.lua`), and member by member.
-- A row's list and its first strands are merged by arrival. Further strands follow in blocks.
--
-- The path is where the walk stands, with a word for each level. A word of '' is that level's start. Each
-- function returns true if it came to its end, and otherwise leaves the path where it stopped.
-- Workers go on between two calls, so no word is a rank in a set whose order they change.
local keys = require('call.keys')
local packing = require('call.packing')
local lane_records = require('records.lane')
local member_records = require('records.member')
local queues = require('records.queue')
local tasks = require('records.task')
local tenants = require('records.tenant')
local lines = require('reading.lines')
local search = require('reading.search')

local call, format = redis.call, string.format

-- The last three are of one block: the last task that was taken from its strands, and from its list.
local TENANT_SCAN, TENANT, MEMBERS_LEAD, ROW, FIRST_MEMBERS, MEMBER_SCAN, MEMBER = 1, 2, 3, 4, 5, 6, 7
local MEMBER_ROW, BLOCK, SEQ, INDEX, ELEMENT = 8, 9, 10, 11, 12
local MEMBERS_BY_TURN, STRANDS_A_BLOCK, CHUNK = 8, 16, 32

local walking = {}

local function move(path, level, word)
  if path[level] ~= word then
    path[level] = word
    for deeper = level + 1, ELEMENT do
      path[deeper] = ''
    end
  end
end

local function next_in_list(path, key, lane)
  local due, seq, deadline, ref = string.match(path[ELEMENT], '^(%d+),(%d+),(%d+),(.*)$')
  local from, found = 0, {}
  if ref then
    local last = { due = tonumber(due), seq = tonumber(seq), deadline = tonumber(deadline), ref = ref }
    local index, is_there = lines.index_in(key, lane, last, tonumber(path[INDEX]))
    from = is_there and index + 1 or index
  end
  for at, element in ipairs(call('LRANGE', key, from, from + CHUNK - 1)) do
    local one = { index = from + at - 1 }
    one.due, one.seq, one.deadline, one.ref = packing.unpack(lane_records.ELEMENT, element)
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
  ctx.budget = ctx.budget - #found / 8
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
    search.add(ctx, s, state, task, table.concat(path, ' '))
  end
end

local function walk_block(ctx, s, row, state, list_key, block)
  while true do
    local listed = list_key and next_in_list(s.path, list_key, row.list) or {}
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

-- Where a strand stands in its lane, as 'due.seq', from a reply with scores. Nil past its end.
local function mark_of(page, number)
  local entry = page[2 * number - 1]
  return entry and page[2 * number] .. '.' .. string.match(entry, '^%d+')
end

local function count_before(key, mark)
  return mark ~= '' and search.count_before(key, (string.gsub(mark, '%.', ' '))) or 0
end

-- The entries of the block that the path has, and the next block's word if there is one. A word is 'how
-- many blocks may follow,its first mark', and once it is begun ',the mark after it'. A strand goes further
-- back with each start, so without that count a slow reader might never reach the end.
local function read_block(path, key)
  local left, first, after = string.match(path[BLOCK], '^(%d*),?([^,]*)(.*)$')
  left = tonumber(left) or 2 * math.ceil(call('ZCARD', key) / STRANDS_A_BLOCK)
  local from, entries = count_before(key, first), {}
  local page, size = call('ZRANGE', key, from, from + STRANDS_A_BLOCK, 'WITHSCORES'), STRANDS_A_BLOCK
  if after == '' then
    path[BLOCK] = format('%d,%s,%s', left, first, mark_of(page, size + 1) or '')
  elseif after ~= ',' then
    size = math.max(0, math.min(size, count_before(key, string.sub(after, 2)) - from))
  end
  for number = 1, size do
    entries[number] = page[2 * number - 1]
  end
  local mark = left > 0 and mark_of(page, size + 1)
  return entries, mark and format('%d,%s', left - 1, mark)
end

local function walk_row(ctx, s, holder, row, state)
  while not search.is_done(ctx, s) do
    local is_first_block, entries, next_word = not string.find(s.path[BLOCK], '^%d+,%d'), {}, nil
    if row.strands then
      entries, next_word = read_block(s.path, lines.key_of(holder, row.strands))
    end
    local list_key = is_first_block and row.list and lines.key_of(holder, row.list)
    if not walk_block(ctx, s, row, state, list_key, lines.strands_at(ctx, holder, entries)) then
      return false
    elseif not next_word then
      return true
    end
    move(s.path, BLOCK, next_word)
  end
  return false
end

-- The holder's rows from the one that the path has at this level.
local function rows_from(path, level, holder)
  local order, name = string.match(path[level], '^(%d+),(.*)$')
  local found = {}
  for _, row in ipairs(lines.rows(holder, path[MEMBERS_LEAD] == '1')) do
    row.word = format('%d,%s', row.order, row.name)
    if row.name == name then
      found = { row }
    elseif row.order >= (tonumber(order) or 0) then
      found[#found + 1] = row
    end
  end
  return found
end

-- Walks the names in a hash, a bucket at a time. The level's word is the cursor of the next bucket, '' at
-- first, and then the names that are left of the last one. The same cursor may give other names later.
local function walk_hash(path, level, key, walk_one, skipped)
  local cursor, names = string.match(path[level], '^%d*'), {}
  for name in string.gmatch(path[level], ',([^,]+)') do
    names[#names + 1] = name
  end
  while true do
    for at, name in ipairs(names) do
      path[level] = cursor .. ',' .. table.concat(names, ',', at)
      if not walk_one(name) then
        return false
      end
    end
    if cursor == '0' then
      return true
    end
    local page = call('HSCAN', key, cursor == '' and '0' or cursor, 'COUNT', '1')
    cursor, names = page[1], {}
    for at = 1, #page[2], 2 do
      names[#names + 1] = not skipped[page[2][at]] and page[2][at] or nil
    end
  end
end

local function walk_member(ctx, s, t, lane, state, name)
  move(s.path, MEMBER, name)
  if search.is_done(ctx, s) then
    return false
  end
  local m = member_records.peek(ctx, t, name)
  -- One that the walk has begun is finished, though it may have been held or let go since.
  if m.listed_lane == lane or s.path[MEMBER_ROW] ~= '' then
    for _, row in ipairs(rows_from(s.path, MEMBER_ROW, m)) do
      move(s.path, MEMBER_ROW, row.word)
      if not walk_row(ctx, s, m, row, state) then
        return false
      end
    end
  end
  return true
end

-- The first few by their turns when the walk came to them, and then the rest in the order of their hash.
local function walk_members(ctx, s, t, lane, state)
  local path, skipped = s.path, { [member_records.TEAM_FIELD] = true }
  if path[FIRST_MEMBERS] == '' then
    local first = call('ZRANGE', lines.members_key(t, lane), 0, MEMBERS_BY_TURN)
    local cursor = first[MEMBERS_BY_TURN + 1] and '' or '0'
    move(path, FIRST_MEMBERS, table.concat(first, ',', 1, math.min(#first, MEMBERS_BY_TURN)))
    path[MEMBER_SCAN] = cursor .. ',' .. path[FIRST_MEMBERS]
  end
  for name in string.gmatch(path[FIRST_MEMBERS], '[^,]+') do
    skipped[name] = true
  end
  return walk_hash(path, MEMBER_SCAN, keys.members(t.q.key, t.id), function(name)
    return walk_member(ctx, s, t, lane, state, name)
  end, skipped)
end

local function walk_tenant(ctx, s, q, id)
  move(s.path, TENANT, id)
  if search.is_done(ctx, s) then
    return false
  end
  local t = tenants.peek(ctx, q, id)
  if s.path[MEMBERS_LEAD] == '' then
    move(s.path, MEMBERS_LEAD, lines.has_bumped_member(ctx, t) and '1' or '0')
  end
  for _, row in ipairs(rows_from(s.path, ROW, t)) do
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

local function walk_tenants(ctx, s, q)
  return walk_hash(s.path, TENANT_SCAN, q.key, function(id)
    return walk_tenant(ctx, s, q, id)
  end, { [queues.FIELD] = true })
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
