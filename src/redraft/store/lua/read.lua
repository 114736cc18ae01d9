-- Reads sessions.
-- Arguments: #ids, drafts (how many of the last drafts to include)
-- Replies: a record for each, or nil
--#include reply

local records = {}
for i, id in ipairs(args.ids) do records[i] = record_of(id, tonumber(args.drafts)) end
return records
