-- Takes a turn at each owner of deferred calls that is due, and that this worker's queues serve.
-- Arguments: #queues (every queue, if none), token, lease, limit
-- Replies: { time until the next is due or -1, now, { owner, its fields, its batch's, backlog } for each }
local MOST_LOOKED_AT = 200

local serves, turns = {}, {}
for _, queue in ipairs(args.queues or {}) do serves[queue] = true end

local owners = call('ZRANGEBYSCORE', key.dispatches, '-inf', NOW, 'LIMIT', 0, MOST_LOOKED_AT)
for _, owner in ipairs(owners) do
  local name = key.dispatch .. owner
  local token, lease_end, noted_queue, orphan = unpack(call('HMGET', name, 'token', 'until', 'queue', 'orphan'))
  local queue = try('HGET', key.batch .. owner, 'queue')
  if type(queue) ~= 'string' then queue = noted_queue end
  -- A purged batch may have had a queue of its own, which nobody serves any more.
  local is_orphan = orphan == '1' or (string.sub(owner, 1, 6) ~= 'queue:' and call('EXISTS', key.batch .. owner) == 0)
  if args.queues and not (serves[queue] or is_orphan) then
    if #owners == MOST_LOOKED_AT then call('ZADD', key.dispatches, NOW, owner) end -- let others be seen
  elseif #turns < tonumber(args.limit) and (token == args.token or NOW >= number(lease_end)) then
    call('HSET', name, 'token', args.token, 'until', NOW + args.lease)
    local fields, batch = call('HGETALL', name), try('HGETALL', key.batch .. owner)
    local spilled = batch.err and 0 or number(call('HGET', key.batch .. owner, 'spilled'))
    turns[#turns + 1] = { owner, fields, batch.err and {} or batch, call('EXISTS', key.backlog .. owner) + spilled }
    call('HDEL', name, 'asked')
  end
end
local soonest = call('ZRANGE', key.dispatches, 0, 0, 'WITHSCORES')
return { soonest[2] and math.max(0, soonest[2] - NOW) or -1, NOW, turns }
