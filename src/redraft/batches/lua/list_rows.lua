-- Lists a batch's rows in input order.
-- Arguments: id, limit, statuses (whether to read them);
--   to go on with a listing: after (a score), last (from the first reply)
-- Replies: { the score at which the listing ends, { { id, score, status }, ... } }
local listing = require 'lib/listing'

local rows = key.rows .. args.id
local last = args.last or call('ZRANGE', rows, -1, -1, 'WITHSCORES')[2]
if not last then return { 0, {} } end
local after = args.after or string.format('%.0f', call('ZRANGE', rows, 0, 0, 'WITHSCORES')[2] - 1)
local page = listing.page(args.id, after, last, tonumber(args.limit))
for _, row in ipairs(args.statuses and page or {}) do
  local status = try('HGET', key.session .. row[1], 'status')
  row[3] = type(status) == 'string' and status or 'failed'
end
return { last, page }
