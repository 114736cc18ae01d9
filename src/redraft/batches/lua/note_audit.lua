-- Notes that an audit's sample has been drawn from the rows as they are now.
-- Arguments: id
local unsaved = require 'lib/unsaved'

if call('EXISTS', key.batch .. args.id) == 0 then return end
call('HSET', key.batch .. args.id, 'audited', NOW)
unsaved.mark(key.batch .. args.id)
