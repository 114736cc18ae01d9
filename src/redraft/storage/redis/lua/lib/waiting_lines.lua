-- A line holds the sessions that wait for one shared resource: a budget, a model's rate limit, a
-- slot for a call, or a worker with no other crash suspect. Whoever frees the resource wakes the
-- head of the line. The line's own due entry does so too, so a lost wake-up costs only time.
local pacing = require 'lib/pacing'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local tenants = require 'lib/tenants'

local IDLE_PACE, WHOLE_WAVE, CLASS = 1000, 2000, WORD * 4096
local MOST_TRIES = 4000 -- so that a place stays within its class
local SINGLES = string.format('(%.0f', CLASS)

-- The place in this line that the session was given for the call that it has yet to make.
local function kept_turn(s, line)
  local turn, of_line = string.match(s.turn or '', '^(%-?%d+) (.*)$')
  return of_line == line and tonumber(turn) or nil
end

-- Once a tenant is in a line, each session stands one step behind the last of its own tenant, or
-- else at the head. So tenants take turns, and the sessions with no tenant count as one.
local function take_turn(s, line)
  local waiting, last = key.line .. line, key.last .. line
  if call('EXISTS', last) == 0 then
    if not s.tenant then return places.position(s) end
    local tail = call('ZREVRANGEBYSCORE', waiting, SINGLES, '-inf', 'LIMIT', 0, 1)[1]
    if tail then call('HSET', last, '', tail) end
  end
  local ahead = call('HGET', last, s.tenant or '')
  local behind = ahead and tonumber(call('ZSCORE', waiting, ahead) or CLASS)
  local head = call('ZRANGEBYSCORE', waiting, '-inf', SINGLES, 'WITHSCORES', 'LIMIT', 0, 1)[2]
  local turn = behind and behind < CLASS and behind + 1 or tonumber(head or s.order)
  call('HSET', last, s.tenant or '', s.id)
  sessions.set(s, 'turn', string.format('%.0f %s', turn, line))
  return turn
end

local function of_tenant(line, tenant) return key.last .. line .. ' ' .. (tenant or '') end

-- A turn is its tenant's, and goes to that tenant's first session in the line. Else a session's
-- second call would wait behind the first calls of its whole backlog. Gives the session that has it.
local function give_turn(line, id)
  local waiting, last = key.line .. line, key.last .. line
  local turn, tenant = call('ZSCORE', waiting, id), try('HGET', key.session .. id, 'tenant')
  if tonumber(turn) >= CLASS or type(tenant) == 'table' then return id end
  while true do
    local oldest = call('ZPOPMIN', of_tenant(line, tenant))[1]
    if not oldest or oldest == id then return id end
    local later = call('ZSCORE', waiting, oldest)
    if later and tonumber(later) < CLASS then
      call('ZADD', waiting, later, id)
      if call('HGET', last, tenant or '') == oldest then call('HSET', last, tenant or '', id) end
      for each, place in pairs({ [id] = later, [oldest] = turn }) do
        local record = key.session .. each
        if call('EXISTS', record) == 1 then call('HSET', record, 'turn', string.format('%.0f %s', place, line)) end
      end
      return oldest
    end
  end
end

-- Single sessions go before a batch's rows. Those whose calls keep failing go last, so that they
-- are not the ones to probe a model. A batch's budget goes to the rows with the fewest attempts,
-- as in its backlog. Else early rows would use it up on attempts that seldom pass.
local function join(s, line, wait)
  if s.line and s.line ~= line then call('ZREM', key.line .. s.line, s.id) end
  local class = 2 * math.min(number(s.stumbles), 100) + (s.batch and 1 or 0)
  local is_shared = class == 0 and (string.find(line, '^rate:') or string.find(line, '^slot:'))
  local turn = is_shared and (kept_turn(s, line) or take_turn(s, line)) or places.position(s)
  if s.batch and not s.stage and line == 'budget:' .. s.batch then
    turn = turn + math.min(number(s.tries), MOST_TRIES) * WORD
  end
  if is_shared and kept_turn(s, line) then
    call('HSETNX', key.last .. line, s.tenant or '', s.id) -- the line may have been empty meanwhile
    call('ZADD', of_tenant(line, s.tenant), places.position(s), s.id)
  end
  call('ZADD', key.line .. line, class * CLASS + turn, s.id)
  due_by('l:' .. line, NOW + (wait or IDLE_PACE))
  sessions.set(s, 'line', line)
end

-- The line of this model, if any, that a tenant's session has to go through although there is room.
-- Else a tenant that keeps submitting would take the room that is freed for those in line.
local function to_go_through(s, model)
  local lines = { 'rate:' .. model, 'slot:' .. model }
  if s.batch or not s.tenant or kept_turn(s, lines[1]) or kept_turn(s, lines[2]) then return nil end
  for _, line in ipairs(lines) do
    if call('ZCOUNT', key.line .. line, '-inf', SINGLES) > 0 then return line end
  end
end

-- Takes sessions out of the line, and gives their ids from the head on.
local function pop(line, how_many)
  local heads = call('ZRANGE', key.line .. line, 0, how_many - 1)
  local has_tenants = #heads > 0 and call('EXISTS', key.last .. line) == 1
  for i = 1, #heads do
    if has_tenants then heads[i] = give_turn(line, call('ZRANGE', key.line .. line, 0, 0)[1]) end
    call('ZREM', key.line .. line, heads[i])
  end
  return heads
end

-- Unless `in_order`, each goes to the front of the queue. The line's head goes there last, so that it runs first.
local function wake(line, how_many, in_order)
  local heads = pop(line, how_many)
  for i = 1, #heads do
    local id = heads[in_order and i or #heads + 1 - i]
    local s = sessions.load(id)
    if s then
      if s.place == 'lease' then
        sessions.set(s, 'woken', 1) -- it joined the line in a run that has not ended; its commit will see this
      elseif in_order and s.tenant then
        places.make_ready(s)
      else
        places.enqueue(s, not in_order)
      end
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

-- Whether the line waits for a budget that no call holds, so that no call's end will move it.
local function is_stalled(kind, id)
  if kind ~= 'budget' then return false end
  local tenant = string.match(id, '^tenant:(.*)$')
  local account = tenant and key.tenant .. tenant or key.batch .. id
  return number(call('HGET', account, 'held_tokens')) == 0
end

-- Gives the time until a line's next wake-up, and how many this one may wake.
local function pace_of(line)
  local kind, name = string.match(line, '^(%a+):(.*)$')
  if kind == 'rate' or kind == 'slot' then
    local rest, room = pacing.room(kind, name)
    if rest then return rest, math.min(room, 500) end
  end
  if is_stalled(kind, name) then return IDLE_PACE, 500 end
  local pace = tonumber(call('HGET', key.pace, line) or IDLE_PACE)
  local how_many = math.min(math.ceil(100 / pace), 500)
  return math.ceil(how_many * pace), how_many
end

-- A budget that deferred calls hold is freed a wave at a time. Those that wait for it go together,
-- after the rows that have just come back. Gives false for any other line.
local function release_wave(line)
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

-- A line for a tenant's spent budget stands still until that is changed or renewed. Gives false for any other.
local function renew_spent(line)
  local tenant = string.match(line, '^spent:(.*):%d+$')
  if not tenant then return false end
  local renews = tenants.renew(tenant)
  local is_over = not renews or line ~= tenants.spent_line(tenant)
  if is_over then wake(line, 500, true) end
  if call('EXISTS', key.line .. line) == 1 then due_by('l:' .. line, is_over and NOW or renews) end
  return true
end

local function on_due(line)
  if renew_spent(line) then return end
  local rest, how_many = pace_of(line)
  if not release_wave(line) and how_many > 0 then wake(line, how_many) end
  if call('EXISTS', key.line .. line) == 1 then
    due_by('l:' .. line, NOW + rest)
  else
    call('HDEL', key.pace, line)
    for _, tenant in ipairs(call('HKEYS', key.last .. line)) do call('DEL', of_tenant(line, tenant)) end
    call('DEL', key.last .. line)
  end
end

return {
  join = join,
  to_go_through = to_go_through,
  wake = wake,
  with_sessions = with_sessions,
  wait_in_line = wait_in_line,
  on_due = on_due,
}
