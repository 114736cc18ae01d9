-- Takes a session out of Redis when it is at rest, and brings it back for a change.
--
-- A caller reads the database after a script has found the session missing. Meanwhile another may
-- have brought it back, changed it and handed it over again. So each departure leaves a mark under a
-- hash of the id, and what the caller has read counts only if that mark is still the same.
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local SLOTS, DIGITS, AT_ONCE = 2048, 4, 1000

local function slot_of(id)
  local hash = 0
  for i = math.max(1, #id - 7), #id do hash = (hash * 31 + string.byte(id, i)) % SLOTS end
  return hash * DIGITS
end

local function last_departure(id)
  local slot = slot_of(id)
  return whole(tonumber(call('GETRANGE', key.departures, slot, slot + DIGITS - 1), 16) or 0)
end

local function note_departure(id, revision)
  call('SETRANGE', key.departures, slot_of(id), string.format('%04x', revision % 65535 + 1))
end

-- Whether no worker will move it, and no deferred call will bill it. `s` may be its stored fields.
local function is_at_rest(id, s)
  local stays = s.spilled or (FINAL[s.status] and not s.place) or (s.place == 'parked' and not s.due)
  return stays and call('EXISTS', key.away .. id) == 0 or false
end

local function delete(id)
  call('DEL', key.session .. id, key.attempts .. id, key.drafts .. id, key.checkpoints .. id, key.events .. id)
end

local function put(command, name, words)
  for i = 1, words and #words or 0, AT_ONCE do
    call(command, name, unpack(words, i, math.min(i + AT_ONCE - 1, #words)))
  end
end

-- Its reservations are lost with the calls that were in flight, but those of deferred calls still hold.
local function count_deferred_calls(s)
  local record, checkpoints = key.session .. s.id, key.checkpoints .. s.id
  local deferred, held = 0, { tokens = 0, cost = 0 }
  for _, id in ipairs(call('SMEMBERS', key.away .. s.id)) do
    local c = read_hash(key.call .. id)
    if c.order == s.order then
      deferred = deferred + (c.detached and 0 or 1)
      held.tokens, held.cost = held.tokens + c.tokens, held.cost + c.cost
    end
  end
  for unit, amount in pairs(held) do
    local lost = hashes.count(record, 'held_' .. unit, 0) - amount
    hashes.add(record, 'held_' .. unit, -lost)
    hashes.add(record, 'spent_' .. unit, math.max(0, lost))
  end
  sessions.set(s, 'deferred', deferred > 0 and deferred)
  s.changed.deferred = true
  for name, value in pairs(read_hash(checkpoints)) do
    local id = string.find(name, '@deferred$') and string.match(value, '^"(%x+) ')
    if id and call('EXISTS', key.call .. id) == 0 then call('HSET', checkpoints, name, 'null') end
  end
  return deferred
end

-- Puts a session that Redis had lost where something will move it again.
local function revive(s)
  s.saved_status, s.saved_owed, s.saved_counters, s.must_copy = false, false, {}, true
  local deferred = count_deferred_calls(s)
  sessions.set(s, 'holds', false)
  sessions.set(s, 'token', false)
  sessions.set(s, 'seq', math.max(NOW, s.seq + 1))
  if s.due and (s.place == 'timer' or s.place == 'parked') then
    call('ZADD', key.due, s.due, s.id)
  elseif s.place ~= 'parked' and not (s.place == 'provider' and deferred > 0) then
    if s.place or not FINAL[s.status] then
      sessions.set(s, 'place', false)
      places.make_ready(s)
    end
  end
  sessions.save(s, false)
end

-- Arguments: #stored_fields, #stored_attempts, #stored_drafts, #stored_checkpoints, #stored_events, was_at_rest
local function bring_back(id)
  delete(id)
  afterwards(function() -- if nothing has changed it, the database still has it as it is
    if not unsaved.is_marked(key.session .. id) then delete(id) end
  end)
  put('HSET', key.session .. id, args.stored_fields)
  put('RPUSH', key.attempts .. id, args.stored_attempts)
  put('RPUSH', key.drafts .. id, args.stored_drafts)
  put('HSET', key.checkpoints .. id, args.stored_checkpoints)
  put('RPUSH', key.events .. id, args.stored_events)
  local s = sessions.load(id)
  if not args.was_at_rest then revive(s) end
  return s
end

-- Gives the session, or nil if there is none. If only the database can tell, it also gives the reply
-- that asks the caller to look there, and to send the request again with what it finds.
-- Arguments: departure (from that reply), and those of `bring_back`
local function find(id)
  local s = sessions.load(id)
  if s or unsaved.is_marked(key.session .. id) then return s end -- the database has yet to hear of a purge
  local departure = last_departure(id)
  if args.departure ~= departure then return nil, { 'look_up', departure } end
  return args.stored_fields and bring_back(id)
end

return { is_at_rest = is_at_rest, note_departure = note_departure, delete = delete, find = find }
