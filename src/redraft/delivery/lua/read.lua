-- Reads the calls in an owner's outbox, or the ids of those in one provider batch.
-- Arguments: owner and limit, or name
-- Replies: { when the oldest and the newest were added, the entries }, or the ids

if args.name then return call('LRANGE', key.sent .. args.name, 0, -1) end
local outbox = key.outbox .. args.owner
local oldest, newest = call('ZRANGE', outbox, 0, 0, 'WITHSCORES'), call('ZRANGE', outbox, -1, -1, 'WITHSCORES')
return { oldest[2] or 0, newest[2] or 0, tonumber(args.limit) > 0 and call('ZRANGE', outbox, 0, args.limit - 1) or {} }
