-- Reads which database is this namespace's.
-- Replies: { now, its fields }
return { NOW, call('HGETALL', key.database) }
