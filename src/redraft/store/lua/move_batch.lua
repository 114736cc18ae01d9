-- Hands a batch over from a queue that served it alone.
-- Arguments: id, from, to
--#include places

if call('HGET', key.batch .. args.id, 'queue') ~= args.from then return end
call('HSET', key.batch .. args.id, 'queue', args.to)
local lane = args.from .. BULK
for _, id in ipairs(call('ZRANGE', key.tickets .. lane, 0, -1)) do
  local s = load(id)
  if s then ready(s); save(s) end
end
call('DEL', key.broker .. lane, key.tickets .. lane)
call('HDEL', key.lanes, lane)
