-- Reads the queue that a session runs on, which for a row is its batch's. Arguments: id
local s = call('HMGET', key.session .. args.id, 'batch', 'queue')
return s[1] and call('HGET', key.batch .. s[1], 'queue') or s[2]
