-- Cancels a batch's open rows, a few hundred at a call. Workers carry on if the caller goes away.
-- Arguments: id, begin (on the first call)
-- Replies: done, more, missing
local batches = require 'lib/batches'
local outboxes = require 'lib/outboxes'

local b = read_hash(key.batch .. args.id)
if not b.state then return 'missing' end
if args.begin and (batches.open_rows(b) > 0 or not b.sealed) then
  batches.begin_stop(args.id, 'caller')
  outboxes.nudge(args.id, 'cancelled')
elseif b.state ~= 'stopping' then
  return 'done'
end
batches.tend(args.id)
return 'more'
