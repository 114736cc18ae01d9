-- Reads sessions.
-- Arguments: #ids, drafts (how many of the last drafts to include)
-- Replies: for as many as there is room for: a record, nil if it was purged, or the time if the
--   database may have it
local records = require 'lib/records'
local unsaved = require 'lib/unsaved'

local found = {}
for i, id in ipairs(args.ids) do
  found[i] = records.read(id, tonumber(args.drafts))
  -- A draft whose judge is being waited for has been paid for, so a reader gets it too.
  local status = found[i] and try('HGET', key.session .. id, 'status')
  local waits = status == 'queued' or status == 'waiting' or status == 'paused'
  local draft = waits and try('HGET', key.checkpoints .. id, 'a/0/@draft')
  if type(draft) == 'string' then
    table.insert(found[i][2], 'unscored')
    table.insert(found[i][2], weighed({ draft })[1])
  end
  if not (found[i] or unsaved.is_marked(key.session .. id)) then found[i] = NOW end
  if not has_room() then break end
end
return found
