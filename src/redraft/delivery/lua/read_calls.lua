-- Reads deferred calls. Those that have been settled are left out.
-- Arguments: #ids, whole (with their requests)
-- Replies: { how many ids there was room for,
--   { id, whether it is wanted, entry, tokens, cost, request, terms, output, failures } for each }
local deferred = require 'lib/deferred'

local found = {}
for i, id in ipairs(args.ids) do
  local c = deferred.load(id)
  if c then
    local more = args.whole and call('HMGET', key.call .. id, 'request', 'terms', 'output', 'failures') or {}
    found[#found + 1] = { id, deferred.is_wanted(c) and 1 or 0, c.entry, c.tokens, c.cost, unpack(weighed(more)) }
  end
  if not has_room() then return { i, found } end
end
return { #args.ids, found }
