-- Lets one process at a time fill Redis from the database, or extends its turn.
-- Arguments: token, lease, migrates (it may take on an earlier release's data), again (even a Redis that is ready)
-- Replies: ready, busy, old (an earlier release's data is there), or the fields of `database`

local known = read_hash(key.database)
if known.ready and not args.again then return 'ready' end
local is_old = known.step == 'migrate'
  or (not next(known) and call('EXISTS', key.stats, key.schedules, key.batches) > 0)
if known.filler ~= args.token then
  if NOW < number(known.filler_until) then return 'busy' end
  if is_old and not args.migrates then return 'old' end
end
call('HDEL', key.database, 'ready')
call('HSET', key.database, 'filler', args.token, 'filler_until', whole(NOW + args.lease))
if is_old then call('HSET', key.database, 'step', 'migrate') end
return call('HGETALL', key.database)
