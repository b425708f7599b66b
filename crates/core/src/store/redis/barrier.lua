-- A write that changes nothing. WAIT covers only what its own connection wrote, but replicas get
-- all writes in order, so those that have this one have everything that came before it.
local key = KEYS[1]
local absent = redis.call('PTTL', key) == -2
redis.call('APPEND', key, '')
if absent then
  redis.call('DEL', key)
end
return 1
