-- Whether Redis has room for more work. Refusing it early leaves room for accepted work to finish,
-- so what counts is the memory that is used, and what every open session has yet to grow by.
local QUEUED_BYTES, GROWTH_OF_A_ROW, GROWTH_OF_A_SINGLE = 1100, 500, 3500 -- besides their texts
local ALLOCATION, USUAL_TEXT, FRESH_FOR = 1.25, 2048, 20
local SAMPLES, WEIGHT_OF_THE_USUAL = 200, 20
local FULL = 'Redis is full, so no attempt starts. Export and purge old results, or raise maxmemory.'

local function note(kind, bytes, times)
  hashes.add(key.stats, 'size:' .. kind, math.ceil(bytes))
  hashes.add(key.stats, 'size:' .. kind .. ':count', times)
end

-- The mean of what was noted, the latest counting most. A few odd ones do not take it far from the usual.
local function mean(kind, usual)
  local sum, count = 'size:' .. kind, 'size:' .. kind .. ':count'
  local known = hashes.read(key.stats, { sum, count })
  local bytes, times = number(known[sum]), number(known[count])
  if times > 2 * SAMPLES then
    hashes.set(key.stats, sum, math.ceil(bytes / times * SAMPLES))
    hashes.set(key.stats, count, SAMPLES)
  end
  return (bytes + usual * WEIGHT_OF_THE_USUAL) / (times + WEIGHT_OF_THE_USUAL)
end

-- Large drafts that have been purged must not keep small ones out.
local function forget_sizes()
  call('HDEL', key.stats, 'size:growth', 'size:growth:count', 'size:queued', 'size:queued:count')
end

local function as_queued(sessions, bytes) return sessions * QUEUED_BYTES + bytes * ALLOCATION end

local function grown_by(is_row, bytes)
  return (is_row and GROWTH_OF_A_ROW or GROWTH_OF_A_SINGLE) + bytes * ALLOCATION
end

local function note_draft(s, draft) note('growth', grown_by(s.batch, #draft), 1) end

-- Redis tells whether it is full only until a script writes, and one script serves many requests.
local function look() is_full() end

-- The bytes that are used, the most that may be or 0, and the machine's. Nil if Redis will not say.
local function usage()
  local info = try('INFO', 'memory')
  if type(info) ~= 'string' then return nil end
  local function field(name) return number(string.match(info, '\n' .. name .. ':(%d+)')) end
  return field('used_memory'), field('maxmemory'), field('total_system_memory')
end

-- The bytes under the high-water mark that are not spoken for, and what one session grows by.
local function spare(used, limit, is_row)
  local growth = mean('growth', grown_by(is_row, USUAL_TEXT))
  return limit * args.high_water - used - call('ZCARD', key.index .. 'open') * growth, growth
end

local function has_room_for(sessions, bytes, is_row)
  -- Asking is costly, so a recent answer serves for one small input.
  local is_small = sessions == 1 and bytes < 4096
  if is_small and NOW < number(hashes.read(key.stats, { 'roomy_until' }).roomy_until) then return true end
  local used, limit = usage()
  local fits = not used or limit == 0
  if not fits then
    local left, growth = spare(used, limit, is_row)
    fits = as_queued(sessions, bytes) + sessions * growth <= left
  end
  hashes.set(key.stats, 'roomy_until', fits and NOW + FRESH_FOR or 0)
  return fits
end

-- Whether so many sessions may start, with inputs of so many bytes in all.
-- Arguments: high_water
local function admits(sessions, bytes, is_row)
  if is_full() or (sessions > 0 and not has_room_for(sessions, bytes, is_row)) then return false end
  if bytes > 0 then note('queued', as_queued(sessions, bytes), sessions) end
  return true
end

-- How many more rows would be admitted, and the bytes of each, if they are like the latest.
local function rows_that_fit()
  local used, limit, machine = usage()
  if not used or limit + machine == 0 then return false end
  local left, growth = spare(used, limit > 0 and limit or machine, true)
  local each = mean('queued', as_queued(1, USUAL_TEXT / 2)) + growth
  return { math.max(0, math.floor(left / each)), math.ceil(each) }
end

return {
  look = look, note_draft = note_draft, forget_sizes = forget_sizes, admits = admits, rows_that_fit = rows_that_fit,
  FULL = FULL,
}
