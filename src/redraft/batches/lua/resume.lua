-- Lets a batch run again.
-- Arguments: id, request, and those of batches.start
-- Replies: ok, missing, stopping
local batches = require 'lib/batches'

local batch = key.batch .. args.id
local v = call('HMGET', batch, 'state', 'request', 'reason', 'refused')
if not v[1] then return 'missing' end
if v[2] == args.request then return 'ok' end -- a replay must not renew the budget twice
if v[1] == 'stopping' then return 'stopping' end
call('HSET', batch, 'request', args.request)
-- Its submit broke off, so no more rows will come.
if v[3] == 'invalid_input' or v[4] then call('HSET', batch, 'sealed', 1) end
batches.start(args.id)
return 'ok'
