-- Notes something about the database, such as why it takes nothing. With no fields, that is over.
-- Arguments: #fields
if args.fields then return call('HSET', key.database, unpack(args.fields)) end
call('HDEL', key.database, 'problem')
