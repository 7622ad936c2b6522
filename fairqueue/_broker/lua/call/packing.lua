-- Redis's `struct` library. fakeredis has none, so the formats that records use are also here:
--   <  little-endian   d  a finite double   B H I  unsigned, of 1, 2 and 4 bytes   s  text and a zero
local has_struct, struct = pcall(function()
  return struct
end)
if has_struct and struct then
  return struct
end

local byte, char, floor = string.byte, string.char, math.floor

local SIZES = { B = 1, H = 2, I = 4 }

local function pack_unsigned(value, size)
  local bytes = {}
  for i = 1, size do
    bytes[i], value = value % 256, floor(value / 256)
  end
  return char(unpack(bytes))
end

local function unpack_unsigned(text, at, size)
  local value = 0
  for i = at + size - 1, at, -1 do
    value = value * 256 + byte(text, i)
  end
  return value
end

local function pack_double(value)
  local fraction, exponent = math.frexp(math.abs(value))
  if value == 0 or exponent < -1021 then
    return '\0\0\0\0\0\0\0\0'
  end
  local mantissa, sign = (fraction * 2 - 1) * 2 ^ 52, value < 0 and 2048 or 0
  local top = (sign + exponent + 1022) * 16 + floor(mantissa / 2 ^ 48)
  return pack_unsigned(mantissa % 2 ^ 48, 6) .. pack_unsigned(top, 2)
end

local function unpack_double(text, at)
  local top = unpack_unsigned(text, at + 6, 2)
  local exponent = floor(top / 16) % 2048
  if exponent == 0 then
    return 0
  end
  local mantissa = top % 16 * 2 ^ 48 + unpack_unsigned(text, at, 6)
  return math.ldexp(1 + mantissa / 2 ^ 52, exponent - 1023) * (top >= 32768 and -1 or 1)
end

local packing = {}

function packing.pack(format, ...)
  local parts = { ... }
  for i = 1, #format - 1 do
    local kind = string.sub(format, i + 1, i + 1)
    if kind == 'd' then
      parts[i] = pack_double(parts[i])
    elseif kind == 's' then
      parts[i] = parts[i] .. '\0'
    else
      parts[i] = pack_unsigned(parts[i], SIZES[kind])
    end
  end
  return table.concat(parts)
end

-- Returns the values, and then the position after them.
function packing.unpack(format, text, start)
  local values, at = {}, start or 1
  for i = 1, #format - 1 do
    local kind = string.sub(format, i + 1, i + 1)
    if kind == 'd' then
      values[i], at = unpack_double(text, at), at + 8
    elseif kind == 's' then
      local zero = string.find(text, '\0', at, true)
      values[i], at = string.sub(text, at, zero - 1), zero + 1
    else
      values[i], at = unpack_unsigned(text, at, SIZES[kind]), at + SIZES[kind]
    end
  end
  values[#format] = at
  return unpack(values)
end

return packing
