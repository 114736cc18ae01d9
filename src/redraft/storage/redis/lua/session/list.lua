-- Lists sessions, newest first. It looks at a bounded number, so a page may come back short.
-- Arguments: status, job, tenant, before (an order number), limit
-- Replies: { ids, the order number to go on from or nil }
local sessions = require 'lib/sessions'

local filtered = args.job or args.tenant
  or (args.status and sessions.index_of(args.status) == sessions.index_of('queued'))
local reach = filtered and (args.job or args.status) and 1000 or tonumber(args.limit)
local indexes = { args.tenant and key.members .. args.tenant or sessions.index_of(args.status) }
if not (args.status or args.tenant) then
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

local function fits(value, wanted) return not wanted or value == wanted end

local ids = {}
for i, entry in ipairs(found) do
  if i > reach or #ids == tonumber(args.limit) then return { ids, found[i - 1].order } end
  local v = filtered and try('HMGET', key.session .. entry.id, 'job', 'status', 'tenant') or {}
  if not filtered or (fits(v[1], args.job) and fits(v[2], args.status) and fits(v[3], args.tenant)) then
    ids[#ids + 1] = entry.id
  end
end
return { ids }
