-- Reads a session's checkpoints.
-- Arguments: id
-- Replies: their names and values, or nil if it is not in Redis
return call('EXISTS', key.session .. args.id) == 1 and weighed(call('HGETALL', key.checkpoints .. args.id))
