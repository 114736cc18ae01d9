-- Hands a single session over from one queue to another. One with deferred calls stays, because
-- only a worker of the queue that sent them collects them.
-- Arguments: id, from, to
-- Replies: nothing, or as from resting.find
local places = require 'lib/places'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'

local s, look_up = resting.find(args.id)
if look_up then return look_up end
if not s or s.batch or s.queue ~= args.from or s.queue == args.to then return end
if call('HEXISTS', key.session .. s.id, 'deferred') == 1 then return end
local is_ready = s.place == 'queue' or s.place == 'backlog'
if is_ready then places.leave(s) end
sessions.set(s, 'queue', args.to)
if is_ready then places.make_ready(s) end
sessions.save(s, false)
if string.find(args.from, PRIVATE, 1, true) == 1 then call('DEL', key.broker .. args.from) end
