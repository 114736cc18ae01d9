-- Notes that a batch could not be fed, among the due index's errors.
-- Arguments: id, message
-- Replies: 1 if the error is news
local due_errors = require 'lib/due_errors'

return due_errors.note('b:' .. args.id, args.message) and 1 or 0
