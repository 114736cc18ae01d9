-- Reads the oldest of what the database has yet to get. It stays until release.lua is told that it is there.
-- Arguments: database and saved (its id, and a revision that it has), in_turn (not if another worker is at it)
-- Replies: nil if there is nothing, behind, or { the revision of the oldest thing that is left or 0, that of this
--   reading, the database's id, sessions, other keys ({ name, type, words } for each), entries }
--   A session is { id, fields, attempts, drafts, checkpoints, events, counters, 1 if it is at rest }.
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local MOST_KEYS, MOST_ENTRIES, PAGE, TURN = 500, 4000, 4, 2000

local function read(command, name, ...)
  local words = try(command, name, ...)
  return words.err and {} or weighed(words)
end

local function counters_of(s)
  local counted, names = sessions.batch_counters(s), { sessions.owed(s) or nil }
  for _, name in ipairs(sessions.COUNTERS) do
    if counted[name] then names[#names + 1] = name end
  end
  if s.stage then names[#names + 1] = 'of_a_stage ' .. (counted.status or '') end
  for name, amount in pairs(counted.lines or {}) do names[#names + 1] = name .. '=' .. amount end
  return table.concat(names, ' ')
end

local function copy_of(id)
  local fields, s = read('HGETALL', key.session .. id), {}
  for i = 1, #fields, 2 do s[fields[i]] = fields[i + 1] end
  local is_sound, counters = pcall(counters_of, s)
  return {
    id, fields, read('LRANGE', key.attempts .. id, 0, -1), read('LRANGE', key.drafts .. id, 0, -1),
    read('HGETALL', key.checkpoints .. id), read('LRANGE', key.events .. id, 0, -1),
    is_sound and counters or '', resting.is_at_rest(id, s) and 1 or 0,
  }
end

local function other_key(name)
  if string.find(name, '^sent:') then return { name, 'list', read('LRANGE', NS .. ':' .. name, 0, -1) } end
  return { name, 'hash', read('HGETALL', NS .. ':' .. name) }
end

local function next_entries(after, count)
  return call('XRANGE', key.history, after and string.match(after, '%d+') .. '-1' or '-', '+', 'COUNT', count)
end

-- The database has a reading that this Redis never gave, so it has come back with older data.
local known = hashes.read(key.database, { 'id', 'collected' })
if FILLER == '' and args.database == known.id and tonumber(args.saved) > number(known.collected) then
  call('HSET', key.database, 'step', 'catch_up')
  call('HDEL', key.database, 'ready')
  return 'behind'
end

local marked = call('ZRANGE', key.unsaved, 0, MOST_KEYS, 'WITHSCORES')
if #marked == 0 and call('XLEN', key.history) == 0 then return false end
if args.in_turn and not call('SET', key.saving, 1, 'NX', 'PX', TURN) then return false end

local copies, others, oldest_left = {}, { other_key('stats') }, math.huge
for i = 1, #marked, 2 do
  if i > 2 * MOST_KEYS or not has_room() then
    oldest_left = tonumber(marked[i + 1])
    break
  end
  local id = string.match(marked[i], '^session:(.*)$')
  if id then copies[#copies + 1] = copy_of(id) else others[#others + 1] = other_key(marked[i]) end
end

renew_room()
local entries, page = {}, next_entries(nil, PAGE)
while #page > 0 and #entries < MOST_ENTRIES and has_room() do
  for _, entry in ipairs(page) do
    weighed(entry[2])
    entries[#entries + 1] = entry
  end
  page = next_entries(entries[#entries][1], PAGE)
end
if #page > 0 then oldest_left = math.min(oldest_left, tonumber(string.match(page[1][1], '%d+'))) end

local revision = unsaved.next_revision()
hashes.set(key.database, 'collected', revision)
return { oldest_left < math.huge and whole(oldest_left) or 0, revision, known.id, copies, others, entries }
