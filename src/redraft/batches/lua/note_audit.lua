-- Notes that an audit's sample has been drawn from the rows as they are now.
-- Arguments: id
if call('EXISTS', key.batch .. args.id) == 1 then call('HSET', key.batch .. args.id, 'audited', NOW) end
