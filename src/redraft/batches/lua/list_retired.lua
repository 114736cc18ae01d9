-- Lists some of the rows that a batch's input no longer has. One may come twice.
-- Arguments: id, cursor
-- Replies: { the next cursor or 0, ids }
return call('SSCAN', key.retired .. args.id, args.cursor, 'COUNT', 200)
