-- A line holds the sessions that wait for one shared resource: a budget, a model's rate limit, a
-- slot for a call, or a worker with no other crash suspect. Whoever frees the resource wakes the
-- head of the line. The line's own due entry does so too, so a lost wake-up costs only time.
local places = require 'lib/places'
local sessions = require 'lib/sessions'

local IDLE_PACE = 1000

local function join(s, line, wait)
  if s.line and s.line ~= line then call('ZREM', key.line .. s.line, s.id) end
  call('ZADD', key.line .. line, (s.batch and WORD * 4096 or 0) + s.order, s.id)
  due_by('l:' .. line, NOW + (wait or IDLE_PACE))
  sessions.set(s, 'line', line)
end

local function wake(line, how_many)
  for _, id in ipairs(call('ZRANGE', key.line .. line, 0, how_many - 1)) do
    call('ZREM', key.line .. line, id)
    local s = sessions.load(id)
    if s then
      -- It joined the line in a pass that has not ended yet. Its commit will see the mark.
      if s.place == 'lease' then sessions.set(s, 'woken', 1) else places.enqueue(s, true) end
      sessions.save(s)
    end
  end
end

local function wait_in_line(s, line, reason)
  if s.woken then return places.enqueue(s, true) end
  places.leave(s)
  join(s, line)
  sessions.set(s, 'place', 'line')
  places.set_status(s, 'waiting', reason)
end

local function tend_line(line)
  local pace = tonumber(call('HGET', key.pace, line) or IDLE_PACE)
  local how_many = math.min(math.ceil(100 / pace), 500)
  wake(line, how_many)
  if call('EXISTS', key.line .. line) == 1 then
    due_by('l:' .. line, NOW + math.ceil(how_many * pace))
  else
    call('HDEL', key.pace, line)
  end
end

return { join = join, wake = wake, wait_in_line = wait_in_line, tend_line = tend_line }
