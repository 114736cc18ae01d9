-- Reads the events that follow a given one, as far as the log still has them.
-- Arguments: id, after
-- Replies: { how many it has had, the events, status, 1 if its post steps are pending }, or nil if it is not in Redis

local v = call('HMGET', key.session .. args.id, 'events', 'status', 'wrapping', 'delivery')
if not v[2] then return false end
local unread = number(v[1]) - args.after
local events = unread > 0 and call('LRANGE', key.events .. args.id, -unread, -1) or {}
return { number(v[1]), weighed(events), v[2], v[3] and v[4] == 'pending' and 1 or 0 }
