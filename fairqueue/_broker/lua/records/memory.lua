-- Records as the last call left them. A Functions library keeps these between calls, so a record that
-- Redis still holds byte for byte is not unpacked again. Nothing depends on finding one here.
--
-- A record is taken out when it is read, and comes back only once it has been written. So a call that
-- fails, or that does not write, leaves nothing here that differs from Redis.
local MOST_RECORDS = 1000

local memory = {}

local shelves, made = {}, 0

-- The records of one queue by their fields in its hash, which include the queue's own.
function memory.shelf_of(key)
  if made > MOST_RECORDS then
    shelves, made = {}, 0
  end
  local shelf = shelves[key]
  if not shelf then
    shelf, made = {}, made + 1
    shelves[key] = shelf
  end
  return shelf
end

-- Nil unless the record is here, and is what is `stored`.
function memory.take(shelf, field, stored)
  local record = shelf[field]
  if record then
    shelf[field] = false
    if record.stored == stored then
      return record
    end
  end
  made = made + 1
end

return memory
