-- Stores a schedule, or without a definition removes it. Storing the same one again changes
-- nothing, so a restart of the fleet does not lose a tick that is due.
-- Arguments: name, definition, next (its first tick)
-- Replies: 1 if it existed, else 0

local entry, stored = 't:' .. args.name, call('HGET', key.schedules, args.name)
if not args.definition then
  call('HDEL', key.schedules, args.name)
  call('HDEL', key.ticks, args.name)
  call('ZREM', key.due, entry)
elseif stored ~= args.definition then
  local last = string.match(call('HGET', key.ticks, args.name) or '', ' (.*)$') or ''
  call('HSET', key.schedules, args.name, args.definition)
  call('HSET', key.ticks, args.name, args.next .. ' ' .. last)
  call('ZADD', key.due, args.next, entry)
end
return stored and 1 or 0
