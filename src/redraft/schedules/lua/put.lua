-- Stores a schedule, or without a definition removes it. Storing the same one again changes
-- nothing, so a restart of the fleet does not lose a tick that is due.
-- Arguments: name, definition, next (its first tick), never (the next tick of one that is paused, and stays so)
-- Replies: 1 if it existed, else 0
local unsaved = require 'lib/unsaved'

local entry, stored = 't:' .. args.name, call('HGET', key.schedules, args.name)
if stored ~= (args.definition or false) then
  unsaved.mark(key.schedules)
  unsaved.mark(key.ticks)
end
if not args.definition then
  call('HDEL', key.schedules, args.name)
  call('HDEL', key.ticks, args.name, args.name .. ' runs')
  call('ZREM', key.due, entry)
elseif stored ~= args.definition then
  local next_tick, last = string.match(call('HGET', key.ticks, args.name) or '0 ', '^(%d+) (.*)$')
  call('HSET', key.schedules, args.name, args.definition)
  if next_tick == args.never then return 1 end
  call('HSET', key.ticks, args.name, args.next .. ' ' .. last)
  call('ZADD', key.due, args.next, entry)
end
return stored and 1 or 0
