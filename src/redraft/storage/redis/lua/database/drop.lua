-- Drops Redis's outdated copies of sessions, and tells the database nothing. Redis is to be emptied next.
-- Arguments: #ids
local resting = require 'lib/resting'

for _, id in ipairs(args.ids or {}) do
  resting.delete(id)
  call('ZREM', key.unsaved, 'session:' .. id)
end
