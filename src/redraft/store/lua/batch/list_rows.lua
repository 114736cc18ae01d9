-- Lists a batch's rows in input order.
-- Arguments: id, after (a position from an earlier reply), limit
-- Replies: id, position, id, position, ...

local from = args.after and '(' .. args.after or '-inf'
return call('ZRANGEBYSCORE', key.rows .. args.id, from, '+inf', 'WITHSCORES', 'LIMIT', 0, args.limit)
