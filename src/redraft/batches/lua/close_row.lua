-- Ends one row of a batch that is being stopped or, without an `id`, the stop itself.
-- Arguments: batch, epoch (that of the stop), id
-- Replies: nothing, or as from resting.find
local batches = require 'lib/batches'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local batch = key.batch .. args.batch
local b = hashes.read(batch, { 'state', 'reason', 'epoch' })
local reason = b.reason
if b.state ~= 'stopping' or b.epoch ~= args.epoch then return end
if not args.id then
  hashes.set(batch, 'state', 'running')
  return unsaved.mark(batch)
end
local s, look_up = resting.find(args.id)
if not s then return look_up end
batches.close_row(s, reason)
if next(s.changed) then sessions.save(s) end
