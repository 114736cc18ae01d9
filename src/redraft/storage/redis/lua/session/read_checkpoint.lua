-- Reads one journal entry.
-- Arguments: id, name
return call('HGET', key.journal .. args.id, args.name)
