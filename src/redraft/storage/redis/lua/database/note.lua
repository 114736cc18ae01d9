-- Notes something about the database, such as why it takes nothing.
-- Arguments: #fields, or over (the name of one that no longer holds)
if args.fields then return call('HSET', key.database, unpack(args.fields)) end
call('HDEL', key.database, args.over)
