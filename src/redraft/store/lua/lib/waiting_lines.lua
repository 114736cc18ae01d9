-- A line holds the sessions that wait for one shared resource: a budget, a model's rate limit, a
-- slot for a call, or a worker with no other crash suspect. Whoever frees the resource wakes the
-- head of the line. The line's own due entry does so too, so a lost wake-up costs only time.
local pacing = require 'lib/pacing'
local places = require 'lib/places'
local sessions = require 'lib/sessions'

local IDLE_PACE, WHOLE_WAVE = 1000, 2000

-- Single sessions go before a batch's rows. Those whose calls keep failing go last, so that they
-- are not the ones to probe a model.
local function join(s, line, wait)
  if s.line and s.line ~= line then call('ZREM', key.line .. s.line, s.id) end
  local class = 2 * math.min(number(s.stumbles), 100) + (s.batch and 1 or 0)
  call('ZADD', key.line .. line, class * WORD * 4096 + s.order, s.id)
  due_by('l:' .. line, NOW + (wait or IDLE_PACE))
  sessions.set(s, 'line', line)
end

local function wake(line, how_many, in_order)
  for _, id in ipairs(call('ZRANGE', key.line .. line, 0, how_many - 1)) do
    call('ZREM', key.line .. line, id)
    local s = sessions.load(id)
    if s then
      -- It joined the line in a pass that has not ended yet. Its commit will see the mark.
      if s.place == 'lease' then sessions.set(s, 'woken', 1) else places.enqueue(s, not in_order) end
      sessions.save(s)
    end
  end
end

-- These lines, or none if all are empty, as they mostly are.
local function with_sessions(lines)
  local names = {}
  for i = 1, #lines do names[i] = key.line .. lines[i] end
  return #names > 0 and call('EXISTS', unpack(names)) > 0 and lines or {}
end

local function wait_in_line(s, line, reason)
  if s.woken then return places.enqueue(s, true) end
  places.leave(s)
  join(s, line)
  sessions.set(s, 'place', 'line')
  places.set_status(s, 'waiting', reason)
end

-- Gives the time until a line's next wake-up, and how many this one may wake.
local function pace_of(line)
  local kind, model = string.match(line, '^(%a+):(.*)$')
  if kind == 'rate' or kind == 'slot' then
    local rest, room = pacing.room(kind, model)
    if rest then return rest, math.min(room, 500) end
  end
  local pace = tonumber(call('HGET', key.pace, line) or IDLE_PACE)
  local how_many = math.min(math.ceil(100 / pace), 500)
  return math.ceil(how_many * pace), how_many
end

-- A budget that deferred calls hold is freed a wave at a time. Those that wait for it go together,
-- after the rows that have just come back. Gives false for any other line.
local function tend_waves(line)
  local id = string.match(line, '^budget:(.*)$')
  if not id then return false end
  local batch = key.batch .. id
  local b = call('HMGET', batch, 'deferred', 'freed', 'sent', 'running')
  if not b[2] and number(b[1]) == 0 then return false end
  if b[2] and number(b[3]) + number(b[4]) == 0 then
    call('HDEL', batch, 'freed')
    wake(line, WHOLE_WAVE, true)
  end
  return true
end

local function tend_line(line)
  local rest, how_many = pace_of(line)
  if not tend_waves(line) and how_many > 0 then wake(line, how_many) end
  if call('EXISTS', key.line .. line) == 1 then
    due_by('l:' .. line, NOW + rest)
  else
    call('HDEL', key.pace, line)
  end
end

return { join = join, wake = wake, with_sessions = with_sessions, wait_in_line = wait_in_line, tend_line = tend_line }
