-- Moves a schedule from one tick to the next, unless another worker has.
-- Arguments: name, from, next, session (the latest run)

local ticks = call('HGET', key.ticks, args.name)
if not ticks or tonumber(string.match(ticks, '^%d+')) ~= tonumber(args.from) then return end
call('HSET', key.ticks, args.name, args.next .. ' ' .. (args.session or ''))
call('ZADD', key.due, args.next, 't:' .. args.name)
