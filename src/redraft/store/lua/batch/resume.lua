-- Lets a batch run again.
-- Arguments: id, request, and those of batches.start
-- Replies: ok, missing, newer, stopping
local batches = require 'lib/batches'

local batch = key.batch .. args.id
local v = call('HMGET', batch, 'state', 'request', 'format', 'reason', 'refused')
if not v[1] then return 'missing' end
if v[2] == args.request then return 'ok' end -- a replay must not renew the budget twice
if number(v[3]) > FORMAT then return 'newer' end
if v[1] == 'stopping' then return 'stopping' end
call('HSET', batch, 'request', args.request)
-- Its submit broke off, so no more rows will come.
if v[4] == 'invalid_input' or v[5] then call('HSET', batch, 'sealed', 1) end
batches.start(args.id)
return 'ok'
