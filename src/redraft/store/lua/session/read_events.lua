-- Reads the events that follow a given one, as far as the log still has them.
-- Arguments: id, after
-- Replies: { the first one's number, events, status, wrapping }, or nil

local v = call('HMGET', key.session .. args.id, 'events', 'status', 'wrapping')
if not v[2] then return false end
local total, log = number(v[1]), key.events .. args.id
local unread = math.min(total - args.after, call('LLEN', log))
return { total - unread + 1, unread > 0 and call('LRANGE', log, -unread, -1) or {}, v[2], v[3] }
