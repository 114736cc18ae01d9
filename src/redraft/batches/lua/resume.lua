-- Lets a batch run again.
-- Arguments: id, request, and those of batches.start
-- Replies: ok, missing, stopping
local batches = require 'lib/batches'

local batch = key.batch .. args.id
local state, request = unpack(call('HMGET', batch, 'state', 'request'))
if not state then return 'missing' end
if request == args.request then return 'ok' end -- a replay must not renew the budget twice
if state == 'stopping' then return 'stopping' end
call('HSET', batch, 'request', args.request)
batches.start(args.id)
return 'ok'
