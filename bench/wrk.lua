-- Sends the requests that load.py describes, and checks every response. Needs `--threads 1`.
-- Arguments: the head up to a key's number, the body's file, and how many keys to cycle through
-- (0 for a new one each time, when no response may be a replay).
local head, tail, expected, key_count
local sent = 0
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  local file = assert(io.open(args[2], "rb"))
  expected = file:read("*a")
  file:close()
  head, tail, key_count = args[1], "\r\n\r\n" .. expected, tonumber(args[3])
  wrong, example = 0, ""
end

function request()
  sent = sent + 1
  return head .. string.format("%012d", key_count > 0 and sent % key_count or sent) .. tail
end

function response(status, headers, body)
  local replayed = headers["idempotent-replayed"] == "true"
  if status ~= 201 or body ~= expected or replayed ~= (key_count > 0) then
    wrong = wrong + 1
    example = string.format("status %d, replayed %s, body %s", status, tostring(replayed), body:sub(1, 200))
  end
end

function done(summary)
  local errors = summary.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  local thread = threads[1]
  io.write(string.format("RESULT %d %d %d %s\n",
    summary.requests, broken, thread:get("wrong"), thread:get("example")))
end
