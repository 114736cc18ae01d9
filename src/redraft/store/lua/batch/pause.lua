-- Pauses a batch. Calls in flight finish, and no other starts.
-- Arguments: id
local verdicts = require 'lib/verdicts'

verdicts.pause_batch(args.id, 'caller')
