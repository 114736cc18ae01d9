-- Reads the counts behind the console and the metrics.
-- Replies: { totals, why the database takes nothing, queues (name, depth, oldest wait, ...), overdue entries,
--   some of the entries that the due index fails on, with their errors, the state of each owner of deferred calls,
--   the rows of all batches for each of the statuses }
-- Arguments: #statuses, #served (the queues that live workers read)
local batches = require 'lib/batches'
local places = require 'lib/places'
local tenants = require 'lib/tenants'

local OVERDUE, MOST_OWNERS, MOST_TENANTS = 60000, 1000, 1000

local function longest_wait(waiting)
  local oldest = call('ZRANGE', waiting, 0, 0)[1]
  local since = oldest and try('HGET', key.session .. oldest, 'updated')
  return NOW - (type(since) == 'string' and tonumber(since) or NOW)
end

local queues = {}
for lane in pairs(read_hash(key.lanes)) do
  local tickets = key.tickets .. lane
  queues[#queues + 1] = { string.match(lane, '^[%w_.-]+'), call('ZCARD', tickets), longest_wait(tickets) }
  local depth, longest = hashes.count(key.stats, 'backlog:' .. lane, 0), 0
  for _, tenant in ipairs(call('ZRANGE', key.turns .. lane, 0, MOST_TENANTS - 1)) do
    local backlog = places.tenant_backlog(tenant, lane)
    if call('EXISTS', key.line .. tenants.spent_line(tenant)) == 1 then
      depth = depth - call('ZCARD', backlog)
    else
      longest = math.max(longest, longest_wait(backlog))
    end
  end
  if depth > 0 then queues[#queues + 1] = { lane, depth, longest } end
end

local OF_A_BATCH = { 'state', 'queue', 'spilled', 'admits', 'in_line', 'sent', 'started', 'held_at' }
local served = {}
for _, queue in ipairs(args.served or {}) do served[queue] = true end

-- A backlog waits for workers if none has taken the rows ahead of it, and no row waits at a limit.
local function add_backlog(id)
  local b = hashes.read(key.batch .. id, OF_A_BATCH)
  if b.state ~= 'running' or b.admits or number(b.in_line) > 0 then return end
  if served[b.queue] and number(b.sent) == 0 then return end
  local waiting = math.min(call('ZCARD', key.backlog .. id) + number(b.spilled), batches.room_in(id))
  local since = math.max(number(b.started), number(b.held_at))
  if waiting > 0 then queues[#queues + 1] = { b.queue, waiting, NOW - since } end
end

local rows = {}
for i = 1, #args.statuses do rows[i] = 0 end
for _, id in ipairs(call('ZREVRANGE', key.batches, 0, -1)) do
  -- A batch with a damaged key is left out. The due index reports it, and this is how `doctor` hears.
  local counts = try('HMGET', key.batch .. id, unpack(args.statuses))
  for i = 1, #rows do rows[i] = rows[i] + number(counts[i]) end
  pcall(add_backlog, id)
end
local overdue = call('ZCOUNT', key.due, '-inf', NOW - OVERDUE)
local dispatches = {}
for _, owner in ipairs(call('ZRANGE', key.dispatches, 0, MOST_OWNERS - 1)) do
  dispatches[#dispatches + 1] = call('HGET', key.dispatch .. owner, 'state') or '{}'
end
local failing = call('HSCAN', key.failing, 0, 'COUNT', 20)[2]
local problem = hashes.read(key.database, { 'problem' }).problem
return { call('HGETALL', key.stats), problem, queues, overdue, failing, dispatches, rows }
