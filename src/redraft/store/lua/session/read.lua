-- Reads sessions.
-- Arguments: #ids, drafts (how many of the last drafts to include)
-- Replies: a record for each, or nil
local records = require 'lib/records'

local found = {}
for i, id in ipairs(args.ids) do found[i] = records.read(id, tonumber(args.drafts)) end
return found
