-- Reads a mark of a batch's counters or, given that and new counts, makes those its counters.
-- Arguments: id, #names (of the counters); then mark and #counts too
-- Replies: the mark; then done, or moved (rows have changed meanwhile)
local unsaved = require 'lib/unsaved'

local batch = key.batch .. args.id
local values = call('HMGET', batch, 'epoch', 'moves', unpack(args.names))
for i = 1, #values do values[i] = values[i] or '' end
local mark = table.concat(values, ' ')
if not args.mark then return mark end
if args.mark ~= mark then return 'moved' end
if call('EXISTS', batch) == 0 then return 'done' end
for i, name in ipairs(args.names) do hashes.set(batch, name, args.counts[i]) end
unsaved.mark(batch)
due_by('b:' .. args.id, NOW)
return 'done'
