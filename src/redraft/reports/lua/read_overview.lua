-- Reads the counts behind the console and the metrics.
-- Replies: { totals, why the database takes nothing, queues (name, depth, oldest wait, ...), overdue entries,
--   some of the entries that the due index fails on, with their errors, the state of each owner of deferred calls,
--   the rows of all batches for each of the statuses }
-- Arguments: #statuses
local places = require 'lib/places'

local OVERDUE, MOST_OWNERS = 60000, 1000

local function longest_wait(waiting)
  local oldest = call('ZRANGE', waiting, 0, 0)[1]
  local since = oldest and try('HGET', key.session .. oldest, 'updated')
  return NOW - (type(since) == 'string' and tonumber(since) or NOW)
end

local queues = {}
for lane in pairs(read_hash(key.lanes)) do
  local tickets, tenant = key.tickets .. lane, call('ZRANGE', key.turns .. lane, 0, 0)[1]
  queues[#queues + 1] = { string.match(lane, '^[%w_.-]+'), call('ZCARD', tickets), longest_wait(tickets) }
  if tenant then
    local depth = hashes.count(key.stats, 'backlog:' .. lane, 0)
    queues[#queues + 1] = { lane, depth, longest_wait(places.tenant_backlog(tenant, lane)) }
  end
end
local rows = {}
for i = 1, #args.statuses do rows[i] = 0 end
for _, id in ipairs(call('ZREVRANGE', key.batches, 0, -1)) do
  -- A batch with a damaged key is left out. The due index reports it, and this is how `doctor` hears.
  local b = try('HMGET', key.batch .. id, 'state', 'queue', 'spilled', unpack(args.statuses))
  local waiting = try('ZCARD', key.backlog .. id)
  for i = 1, #rows do rows[i] = rows[i] + number(b[3 + i]) end
  waiting = type(waiting) == 'number' and waiting + number(b[3]) or 0
  if b[1] == 'running' and waiting > 0 then queues[#queues + 1] = { b[2], waiting, 0 } end
end
local overdue = call('ZCOUNT', key.due, '-inf', NOW - OVERDUE)
local dispatches = {}
for _, owner in ipairs(call('ZRANGE', key.dispatches, 0, MOST_OWNERS - 1)) do
  dispatches[#dispatches + 1] = call('HGET', key.dispatch .. owner, 'state') or '{}'
end
local failing = call('HSCAN', key.failing, 0, 'COUNT', 20)[2]
local problem = hashes.read(key.database, { 'problem' }).problem
return { call('HGETALL', key.stats), problem, queues, overdue, failing, dispatches, rows }
