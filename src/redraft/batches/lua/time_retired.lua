-- Starts the clocks of a batch's retired rows, a part at a call.
-- Arguments: id, cursor
-- Replies: the next cursor, or '0'
local retired = require 'lib/retired'

return retired.set_clocks(args.id, args.cursor)
