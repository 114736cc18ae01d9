-- Lists sessions, newest first. It looks at a bounded number, so a page may come back short.
-- Arguments: status, job, before (an order number), limit
-- Replies: { ids, the order number to go on from or nil }
local sessions = require 'lib/sessions'

local filtered = args.job or (args.status and sessions.index_of(args.status) == sessions.index_of('queued'))
local reach = filtered and 1000 or tonumber(args.limit)
local indexes = { sessions.index_of(args.status) }
if not args.status then
  indexes[2] = sessions.index_of('paused')
  for status in pairs(FINAL) do indexes[#indexes + 1] = sessions.index_of(status) end
end

local found = {}
for _, index in ipairs(indexes) do
  local from = args.before and '(' .. args.before or '+inf'
  local flat = call('ZREVRANGEBYSCORE', index, from, '-inf', 'WITHSCORES', 'LIMIT', 0, reach + 1)
  for i = 1, #flat, 2 do found[#found + 1] = { id = flat[i], order = tonumber(flat[i + 1]) } end
end
table.sort(found, function(a, b) return a.order > b.order end)

local ids = {}
for i, entry in ipairs(found) do
  if i > reach or #ids == tonumber(args.limit) then return { ids, found[i - 1].order } end
  local v = filtered and try('HMGET', key.session .. entry.id, 'job', 'status') or {}
  if not filtered or ((not args.job or v[1] == args.job) and (not args.status or v[2] == args.status)) then
    ids[#ids + 1] = entry.id
  end
end
return { ids }
