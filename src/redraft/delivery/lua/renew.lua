-- Extends a turn.
-- Arguments: owner, token, lease
local outboxes = require 'lib/outboxes'

if outboxes.is_ours() then call('HSET', key.dispatch .. args.owner, 'until', NOW + args.lease) end
