-- Moves a schedule from one tick to the next, unless another worker has.
-- Arguments: name, from, next, paused (the next tick never comes), #runs (the latest first)
-- Replies: 1 if it was moved
local unsaved = require 'lib/unsaved'

local ticks, runs = call('HGET', key.ticks, args.name), args.runs or {}
if not ticks or tonumber(string.match(ticks, '^%d+')) ~= tonumber(args.from) then return 0 end
call('HSET', key.ticks, args.name, args.next .. ' ' .. (runs[1] or ''), args.name .. ' runs', table.concat(runs, ' '))
unsaved.mark(key.ticks)
local entry = 't:' .. args.name
if args.paused then call('ZREM', key.due, entry) else call('ZADD', key.due, args.next, entry) end
return 1
