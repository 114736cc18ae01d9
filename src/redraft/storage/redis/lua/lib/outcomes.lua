-- The counts that a learned ladder goes by. Each situation (ladder/pass_rates.py) is a field, and its
-- value is "attempts passes cost input output". `total` and `since` tell a reader what has changed.
local unsaved = require 'lib/unsaved'

local HALVE_AT, WEEK = 2000, 604800000

local function read(stored)
  local tally = {}
  for word in string.gmatch(stored or '', '%S+') do tally[#tally + 1] = tonumber(word) end
  return tally
end

local function written(tally, factor)
  local words = {}
  for i = 1, #tally do words[i] = string.format('%.9g', tally[i] * factor) end
  return table.concat(words, ' ')
end

-- Arguments: scope, situation, #tally. A full count is halved, so recent rows always matter.
local function add(s)
  local name = key.outcomes .. args.scope
  local tally = read(hashes.read(name, { args.situation })[args.situation])
  for i, amount in ipairs(args.tally) do tally[i] = (tally[i] or 0) + amount end
  hashes.set(name, args.situation, written(tally, tally[1] >= HALVE_AT and 0.5 or 1))
  if s.batch then unsaved.mark(name) end
  if hashes.count(name, 'total', 1) > 1 then return end
  call('HSET', name, 'since', NOW)
  -- A job has no end, and what it has given up on would never be tried again.
  if not s.batch then call('PEXPIRE', name, WEEK) end
end

-- Keeps only this share of every count.
local function fade(scope, share)
  local name = key.outcomes .. scope
  unsaved.mark(name)
  if share <= 0 then return call('DEL', name) end
  for field, stored in pairs(read_hash(name)) do
    if field == 'since' then
      hashes.set(name, field, math.max(NOW, stored + 1))
    elseif field ~= 'total' then
      hashes.set(name, field, written(read(stored), share))
    end
  end
end

return { add = add, fade = fade }
