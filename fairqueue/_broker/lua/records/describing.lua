-- A queue's or a tenant's record as JSON, so that only Lua knows how those are packed.
local LASTING_TABLES = { lanes = true, main_line = true, extra = true }

local describing = {}

-- `more` is optional: fields to add.
function describing.as_json(record, more)
  local fields = more or {}
  for name, value in pairs(record.stored and record or {}) do
    local is_raw = name == 'stored' or string.find(name, '^read_ahead')
    if not is_raw and (type(value) ~= 'table' or LASTING_TABLES[name]) then
      fields[name] = value
    end
  end
  return cjson.encode(fields)
end

return describing
