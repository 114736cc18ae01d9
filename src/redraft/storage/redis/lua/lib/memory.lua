-- Whether Redis is short of memory. Refusing new work early leaves room for accepted work to finish.
local FRESH_FOR = 20
local FULL = 'Redis is full, so no attempt starts. Raise maxmemory.'
local short

-- Redis tells whether it is full only until a script writes, and one script serves many requests.
local function look() is_full() end

-- The bytes that are left under the high-water mark, or nil if there is none.
local function spare()
  local info = try('INFO', 'memory')
  if type(info) ~= 'string' then return nil end
  local used, limit = string.match(info, '\nused_memory:(%d+)'), string.match(info, '\nmaxmemory:(%d+)')
  return number(limit) > 0 and math.floor(limit * HIGH_WATER - used) or nil
end

local function is_over_the_mark() return (spare() or 0) < 0 end

-- Asking is costly, so a recent answer serves, unless a large input is `coming`.
local function is_short(coming)
  if is_full() then return true end
  if coming then return is_over_the_mark() end
  if short == nil then
    short = NOW >= number(hashes.read(key.stats, { 'roomy_until' }).roomy_until) and is_over_the_mark()
    if not short and NOW >= hashes.count(key.stats, 'roomy_until', 0) then
      hashes.set(key.stats, 'roomy_until', NOW + FRESH_FOR)
    end
  end
  return short
end

return { look = look, spare = spare, is_short = is_short, FULL = FULL }
