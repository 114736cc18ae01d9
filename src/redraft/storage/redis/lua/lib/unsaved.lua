-- What the database has yet to get: the keys that have changed, and the history's new entries.
-- storage/hand_over.py takes both there.
local MICROSECONDS = clock[1] * 1000000 + clock[2] + ARGV[2] * 1000
local REVISION, marked, latest = { 'revision' }, {}, nil

-- A number above all that were given before. It follows the clock, so that also holds after Redis is emptied.
local function next_revision()
  latest = latest or math.max(number(hashes.read(key.database, REVISION).revision), MICROSECONDS - 1)
  latest = latest + 1
  hashes.set(key.database, 'revision', latest)
  return whole(latest)
end

local function entry_of(name) return string.sub(name, #NS + 2) end

-- Has a key copied as it then is, or deleted from the database if it is gone.
-- One that is marked already keeps its place, or a key that changes often would never have its turn.
local function mark(name)
  if marked[name] then return end
  marked[name] = true
  local revision, entry = next_revision(), entry_of(name)
  if call('ZADD', key.unsaved, 'NX', revision, entry) == 0 then call('HSET', key.remarked, entry, revision) end
end

local function is_marked(name) return call('ZSCORE', key.unsaved, entry_of(name)) end

-- Adds to a session's history, and gives the entry's id. `fields` has names and values in turn, and
-- those with no value are left out. The names are those of the table `history`.
local function log(s, kind, fields)
  local words, n = { 'kind', kind, 'session_id', s.id, 'job', s.job }, 6
  if s.key then words[n + 1], words[n + 2], n = 'key', s.key, n + 2 end
  if s.batch then words[n + 1], words[n + 2], n = 'batch_id', s.batch, n + 2 end
  if s.tenant then words[n + 1], words[n + 2], n = 'tenant', s.tenant, n + 2 end
  for i = 1, #fields, 2 do
    if fields[i + 1] then words[n + 1], words[n + 2], n = fields[i], fields[i + 1], n + 2 end
  end
  local id = next_revision()
  call('XADD', key.history, id .. '-0', unpack(words, 1, n))
  return id
end

return { next_revision = next_revision, mark = mark, is_marked = is_marked, log = log }
