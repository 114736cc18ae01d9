-- Stops a batch for its purge or, once its rows are gone, deletes it.
-- Arguments: id, is_empty
local unsaved = require 'lib/unsaved'

local batch = key.batch .. args.id
unsaved.mark(batch)
if args.is_empty then
  call('DEL', batch, key.backlog .. args.id, key.outcomes .. args.id)
  call('ZREM', key.batches, args.id)
  call('ZREM', key.due, 'b:' .. args.id)
  unsaved.mark(key.outcomes .. args.id)
elseif call('EXISTS', batch) == 1 then
  call('HSET', batch, 'state', 'paused', 'reason', 'caller', 'sealed', 1, 'epoch', unsaved.next_revision())
  call('HDEL', batch, 'pending')
end
