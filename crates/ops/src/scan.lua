-- One step of a scan. It answers with the next cursor, how many records it saw, and the keys of
-- those that may be wanted, so that the others never leave the server.
-- ARGV: the cursor, the keys' pattern and length, the letters of the wanted states, and bytes that
-- a wanted record's details must hold.
local cursor, pattern, length, states, needle = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
local ENCRYPTED = 2
-- The details come first from format 2 on, and their texts end within 2 KiB.
local last = needle == '' and '1' or '2047'
local RESERVATION = '\3O'

local function may_be_wanted(start)
  local version = type(start) == 'string' and start:byte(1)
  if not version or version < 1 or version > 3 then
    return true
  end
  if states ~= '' and not states:find(start:sub(2, 2), 1, true) then
    return false
  end
  return needle == '' or (version > 1 and (start:byte(19) == ENCRYPTED or start:find(needle, 1, true)))
end

local step = redis.call('SCAN', cursor, 'MATCH', pattern, 'COUNT', 1000)
local seen, keys = 0, {}
for _, key in ipairs(step[2]) do
  if #key == length then
    -- Without the right to GETRANGE, each record is read whole.
    local start = redis.pcall('GETRANGE', key, '0', last)
    if type(start) ~= 'string' or start:sub(1, 2) ~= RESERVATION then
      seen = seen + 1
      if may_be_wanted(start) then
        keys[#keys + 1] = key
      end
    end
  end
end
return {step[1], seen, keys}
