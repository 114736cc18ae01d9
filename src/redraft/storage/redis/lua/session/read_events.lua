-- Reads the events that follow a given one, as far as the log still has them.
-- Arguments: id, after
-- Replies: { the first one's number, events, status, wrapping }, or nil
local packing = require 'lib/packing'

local v = call('HMGET', key.session .. args.id, 'events', 'status', 'wrapping', 'packed', 'batch')
if not v[2] then return false end
local total, log = number(v[1]), key.events .. args.id
local row = v[4] and packing.read(args.id, v[5])
local packed = row and #row.event > 0 and row.event
local unread = math.min(total - args.after, packed and #packed or call('LLEN', log))
local events = {}
if unread > 0 then events = packed and { unpack(packed, #packed - unread + 1) } or call('LRANGE', log, -unread, -1) end
return { total - unread + 1, weighed(events), v[2], v[3] }
