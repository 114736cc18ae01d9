-- Begins to cancel a batch's open rows. Workers carry on if the caller goes away.
-- Arguments: id
-- Replies: ok, pending (a submit has to be applied first)
local batches = require 'lib/batches'
local outboxes = require 'lib/outboxes'

local b = read_hash(key.batch .. args.id)
if b.pending then return 'pending' end
if batches.open_rows(b) > 0 then
  batches.begin_stop(args.id, 'caller')
  outboxes.nudge(args.id, 'cancelled')
end
return 'ok'
