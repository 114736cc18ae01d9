-- Hands a batch over from a queue that served it alone.
-- Arguments: id, from, to
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

if call('HGET', key.batch .. args.id, 'queue') ~= args.from then return end
call('HSET', key.batch .. args.id, 'queue', args.to)
unsaved.mark(key.batch .. args.id)
local lane = args.from .. BULK
for _, id in ipairs(call('ZRANGE', key.tickets .. lane, 0, -1)) do
  local s = sessions.load(id)
  if s then places.make_ready(s); sessions.save(s) end
end
call('DEL', key.broker .. lane, key.tickets .. lane)
call('HDEL', key.lanes, lane)
