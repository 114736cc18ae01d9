-- Packs a finished row. As a hash of forty fields it costs Redis 5 KB besides its text, so all that
-- the scripts do not need, with its attempts and a short event log, becomes one string.
--
-- The string is a run of parts, each `LENGTH:TEXT`. The first has the names of the others, each as
-- `,"NAME":`. In that part and in redraft's own JSON, a word that every row repeats is two bytes,
-- which give its place in the batch's list of words. Users' text is stored as it is.
local MOST_EVENT_BYTES = 1024
local CODES, MOST_WORDS = 94, 188
local WHOLE = { policy = true, overrides = true }
local OURS = { policy = true, overrides = true, progress = true, made = true, attempt = true, event = true }

local word_lists = {}

local function learn(words, word)
  local code = string.char(1 + math.floor(words.count / CODES), 33 + words.count % CODES)
  words.codes[word], words.of_code[code], words.count = code, word, words.count + 1
  return code
end

local function words_of(batch)
  local words = word_lists[batch]
  if words then return words end
  words = { count = 0, codes = {}, of_code = {} }
  for _, word in ipairs(call('LRANGE', key.words .. batch, 0, -1)) do learn(words, word) end
  setmetatable(words.codes, { __index = function(_, word)
    if words.count >= MOST_WORDS then return word end
    call('RPUSH', key.words .. batch, word)
    return learn(words, word)
  end })
  setmetatable(words.of_code, { __index = function() error('a word is lost') end })
  word_lists[batch] = words
  return words
end

local function shortened(text, words) return (string.gsub(text, '[,{]"[%a_]+":', words.codes)) end
local function spelled_out(text, words) return (string.gsub(text, '[\1\2].', words.of_code)) end

local function parsed(id, batch)
  local stored, words, at = call('GET', key.packed .. id), words_of(batch), 1
  local function part()
    local _, colon, length = string.find(stored, '^(%d+):', at)
    at = colon + length + 1
    return string.sub(stored, colon + 1, at - 1)
  end
  local row = { fields = {}, attempt = {}, event = {} }
  for name in string.gmatch(spelled_out(part(), words), ',"(.-)":') do
    local value, list = part(), row[name] or row.fields
    if list == row.fields then list[#list + 1] = name end
    list[#list + 1] = OURS[name] and spelled_out(value, words) or value
  end
  assert(at == #stored + 1)
  return row
end

-- A packed row as { fields, attempt, event }, each a list, or nil if it is damaged.
local function read(id, batch)
  local is_whole, row = pcall(parsed, id, batch)
  return is_whole and row or nil
end

local function short_log(s)
  local log, size = number(s.events) <= 32 and try('LRANGE', key.events .. s.id, 0, -1) or {}, 0
  for _, event in ipairs(log) do size = size + #event end
  return size <= MOST_EVENT_BYTES and not log.err and log or {}
end

-- Packs a row that has been saved. Each field that `stays` remains in its hash.
local function pack(s, stays)
  local record, attempts = key.session .. s.id, try('LRANGE', key.attempts .. s.id, 0, -1)
  local fields = read_hash(record)
  if attempts.err or fields.deferred then return end -- lib/deferred.lua counts that down in the hash
  local words, names, parts, left = words_of(s.batch), {}, { false }, {}
  local function add(name, value)
    if OURS[name] then value = WHOLE[name] and words.codes[value] or shortened(value, words) end
    names[#names + 1], parts[#parts + 1] = ',"' .. name .. '":', #value .. ':' .. value
  end
  s.packed, fields.packed = '1', '1'
  for name, value in pairs(fields) do
    if stays(name) then left[#left + 1], left[#left + 2] = name, value else add(name, value) end
  end
  for _, attempt in ipairs(attempts) do add('attempt', attempt) end
  local log = short_log(s)
  for _, event in ipairs(log) do add('event', event) end
  names = shortened(table.concat(names), words)
  parts[1] = #names .. ':' .. names
  call('SET', key.packed .. s.id, table.concat(parts))
  -- Redis never makes a large hash small again, so it is written anew.
  call('DEL', record, key.attempts .. s.id, unpack({ #log > 0 and key.events .. s.id or nil }))
  call('HSET', record, unpack(left))
end

-- Gives a packed row the keys that it had, so that it can be changed.
local function spread(s)
  local row = s.packed and read(s.id, s.batch)
  if not row then return end
  local record, log = key.session .. s.id, key.events .. s.id
  call('HDEL', record, 'packed', 'progress') -- format 2 has a stand-in for `progress` there
  for i = 1, #row.fields, 2 do call('HSETNX', record, row.fields[i], row.fields[i + 1]) end
  for _, attempt in ipairs(row.attempt) do call('RPUSH', key.attempts .. s.id, attempt) end
  if #row.event > 0 then
    call('RPUSH', log, unpack(row.event))
    call('PEXPIRE', log, EVENT_LOG_TTL)
  end
  call('DEL', key.packed .. s.id)
  s.packed = false
end

return { read = read, pack = pack, spread = spread }
