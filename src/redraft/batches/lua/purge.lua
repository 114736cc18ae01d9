-- Stops a batch for its purge or, once its rows are gone, deletes it.
-- Arguments: id, is_empty, #stages (their names)
local outcomes = require 'lib/outcomes'
local unsaved = require 'lib/unsaved'

local batch = key.batch .. args.id
unsaved.mark(batch)
if args.is_empty then
  call('DEL', batch, key.backlog .. args.id, key.outcomes .. args.id)
  call('ZREM', key.batches, args.id)
  call('ZREM', key.due, 'b:' .. args.id)
  unsaved.mark(key.outcomes .. args.id)
  for _, stage in ipairs(args.stages or {}) do outcomes.fade(args.id .. '/' .. stage, 0) end
elseif call('EXISTS', batch) == 1 then
  call('HSET', batch, 'state', 'paused', 'reason', 'caller', 'sealed', 1, 'epoch', unsaved.next_revision())
  call('HDEL', batch, 'pending')
end
