-- Reads the statuses of sessions.
-- Arguments: #ids
-- Replies: a status for each, or nil if it is not in Redis

local found = {}
for i, id in ipairs(args.ids) do
  local status = try('HGET', key.session .. id, 'status')
  found[i] = type(status) == 'table' and 'failed' or status
end
return found
