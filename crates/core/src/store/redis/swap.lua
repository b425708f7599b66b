-- Reads or swaps one record. The reply is one string, which script.rs reads.
-- ARGV: none to read; else the new record and its expiry, then optionally a prior's stamp and the
-- most time that the prior may have left. A stamp is a version, a state and a 16-byte token.
local key, new = KEYS[1], ARGV[1]
local held = redis.call('GET', key)

local function time_left()
  local ms = redis.call('PTTL', key)
  return ms < 0 and 2 ^ 52 or ms
end

local function found()
  return string.format('F%.0f ', time_left()) .. held
end

if not new then
  return held and found() or 'A'
end

if held then
  local stamp = held:sub(1, 18)
  -- The version says nothing of who owns a record.
  local ours = held:sub(2, 18) == 'R' .. new:sub(3, 18)
  if not ours and not (stamp == ARGV[3] and time_left() <= tonumber(ARGV[4])) then
    -- A repeat of a swap that has already been applied.
    if held:sub(2, 18) == new:sub(2, 18) then
      return 'W'
    end
    return ARGV[3] and found() or 'R'
  end
end
redis.call('SET', key, new, 'PX', ARGV[2])
return 'W'
