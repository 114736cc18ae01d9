-- Tenants take turns at a queue. Each has a backlog there, as a batch has, and the tenant that has
-- waited longest for a turn has its oldest session let in next.
local places = require 'lib/places'
local sessions = require 'lib/sessions'

local function next_session(queue)
  local turns = key.turns .. queue
  while true do
    local tenant = call('ZRANGE', turns, 0, 0)[1]
    if not tenant then return nil end
    local backlog = places.tenant_backlog(tenant, queue)
    local id = call('ZRANGE', backlog, 0, 0)[1]
    local s = id and sessions.load(id)
    if s and s.place == 'backlog' and s.tenant == tenant and s.queue == queue then
      call('ZADD', turns, hashes.count(key.stats, 'turn', 1), tenant)
      places.leave(s)
      return s
    end
    places.leave_tenant_backlog(tenant, queue, id or '') -- a damaged session has left its entry behind
  end
end

-- Puts up to `most` tenants' sessions at the front of the queue.
local function let_in(queue, most)
  local chosen = {}
  while #chosen < most do
    local s = next_session(queue)
    if not s then break end
    chosen[#chosen + 1] = s
  end
  for i = #chosen, 1, -1 do
    places.enqueue(chosen[i], true)
    sessions.save(chosen[i])
  end
end

-- For a worker with `room` for so many. Tenants' backlogs get half of it, and whatever the queue
-- leaves of the rest. The queue has sessions with no tenant, and those that have had their turn.
local function fill(queue, room)
  if room <= 0 or call('EXISTS', key.turns .. queue) == 0 then return end
  local half = math.floor((room + hashes.count(key.stats, 'shared', room) % 2) / 2)
  let_in(queue, math.max(half, room - call('LLEN', key.broker .. queue)))
end

-- A worker that is idle waits on the queue itself, so that must not stay empty while tenants wait.
local function keep_fed(queue)
  if call('EXISTS', key.turns .. queue) == 1 and call('LLEN', key.broker .. queue) == 0 then let_in(queue, 1) end
end

return { fill = fill, keep_fed = keep_fed }
