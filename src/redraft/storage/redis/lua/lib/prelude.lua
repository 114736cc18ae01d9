-- Opens every script: the namespace, Redis's clock, and the named arguments.
-- ARGV is: namespace, clock offset (tests skip ahead with it), result TTL, the share of Redis's memory
-- that new work may fill, the token of a process that fills Redis from the database, and
-- then one or more requests. Each is name/value pairs, and ends with '.'.
-- A name that starts with '#' is followed by a count and that many values. Times are milliseconds.
local NS, RESULT_TTL, HIGH_WATER, FILLER = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local clock = redis.call('TIME')
local NOW = clock[1] * 1000 + math.floor(clock[2] / 1000) + ARGV[2]
-- Each use of a global would be a search of Redis's guarded table of them.
local ARGV, ipairs, pairs, tonumber, type, unpack = ARGV, ipairs, pairs, tonumber, type, unpack

local args

-- Reads the request that starts at word `i` into `args`, and gives the start of the next.
local function read_request(i)
  local byte = string.byte
  args = {}
  while true do
    local name = ARGV[i]
    if name == '.' then return i + 1 end
    if byte(name) == 35 then
      local list, count = {}, tonumber(ARGV[i + 1])
      for j = 1, count do list[j] = ARGV[i + 1 + j] end
      args[string.sub(name, 2)] = list
      i = i + 2 + count
    else
      args[name] = ARGV[i + 1]
      i = i + 2
    end
  end
end

-- Redis serves nobody else while a script runs, so one call reads only so many bytes.
local MOST_BYTES = 4194304
local room = MOST_BYTES

-- Counts a list of texts against that, and gives it back.
local function weighed(texts)
  for i = 1, #texts do room = room - (texts[i] and #texts[i] or 0) end
  return texts
end

local function has_room() return room > 0 end

local function renew_room() room = MOST_BYTES end

local tidy_up

-- Has a function run when the present request ends, also if that fails.
local function afterwards(action) tidy_up = action end

-- Runs a script's body for each request, so that an error in one leaves the others alone.
-- Gives { their replies, { number, error, number, error, ... } }. The caller sends again the
-- requests that there was no room for.
local function serve(body)
  local replies, errors, i = {}, {}, 6
  while ARGV[i] and room > 0 do
    i = read_request(i)
    local worked, reply = pcall(body)
    if tidy_up then tidy_up() end
    tidy_up = nil
    replies[#replies + 1] = worked and reply or false
    if not worked then
      errors[#errors + 1] = #replies
      errors[#errors + 1] = type(reply) == 'table' and reply.err or tostring(reply)
    end
  end
  return { replies, errors }
end

local function number(value) return value and tonumber(value) or 0 end

-- A whole number as text. Lua's own spelling rounds a large one.
local function whole(value) return string.format('%.0f', value) end
