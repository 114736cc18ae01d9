-- Reads what tells a worker that a batch may have better examples than those which it has.
-- Arguments: batch, counter (the field that counts its passed rows)
-- Replies: { when it was last started, that count }
return call('HMGET', key.batch .. args.batch, 'started', args.counter)
