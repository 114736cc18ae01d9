-- Ends a submit, all of whose rows are applied.
-- Arguments: those of lib/rows.lua, after, picked (a sample as JSON),
--   unchanged (the share of the stored rows that the submit left as they were)
-- Replies: ok, over
local batches = require 'lib/batches'
local outboxes = require 'lib/outboxes'
local outcomes = require 'lib/outcomes'
local rows = require 'lib/rows'
local unsaved = require 'lib/unsaved'

local id, batch = args.batch, key.batch .. args.batch
if not rows.is_pending() then return 'over' end
if tonumber(args.unchanged) < 1 then outcomes.fade(id, tonumber(args.unchanged)) end
call('HSET', batch, 'sealed', 1)
call('HDEL', batch, 'admits', 'pending', 'applied', 'applying_until')
if args.picked then call('HSET', batch, 'sample', args.picked) end
if args.sample then call('HSET', batch, 'admits', 'sample') end
unsaved.mark(batch)
batches.on_due(id)
outboxes.nudge(id, 'resumed')
due_by('b:' .. id, NOW)
return 'ok'
