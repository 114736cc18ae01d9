-- Opens every script: the namespace, Redis's clock, and the named arguments.
-- ARGV is: namespace, clock offset (tests skip ahead with it), result TTL, the caller's
-- format version, then name/value pairs.
-- A name that starts with '#' is followed by a count and that many values. Times are milliseconds.
local call = redis.call
local NS, RESULT_TTL, FORMAT = ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4])
local clock = call('TIME')
local NOW = clock[1] * 1000 + math.floor(clock[2] / 1000) + ARGV[2]

local args = {}
do
  local i = 5
  while i <= #ARGV do
    local name = ARGV[i]
    if string.byte(name) == 35 then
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

local function number(value) return tonumber(value or 0) or 0 end

local function read_hash(name)
  local flat, fields = call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end
