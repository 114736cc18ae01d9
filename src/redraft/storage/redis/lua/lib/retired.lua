-- The rows that a batch's input no longer has. They keep their results for as long as a single
-- session does, in case they come back, and are then deleted.
local lifecycle = require 'lib/lifecycle'
local sessions = require 'lib/sessions'

local LOOK_AGAIN = 60000

-- Starts the clock of some of a batch's retired rows, unless it runs. Gives the cursor for the rest.
local function set_clocks(batch, cursor)
  local found = call('SSCAN', key.retired .. batch, cursor, 'COUNT', 1000)
  for _, id in ipairs(found[2]) do
    if RESULT_TTL > 0 then
      call('ZADD', key.leaving, 'NX', NOW + RESULT_TTL, batch .. ' ' .. id)
    else
      call('ZREM', key.leaving, batch .. ' ' .. id)
    end
  end
  return tostring(found[1])
end

local function unlist(batch, id)
  call('SREM', key.retired .. batch, id)
  call('ZREM', key.leaving, batch .. ' ' .. id)
end

-- A submit that is loading may be about to take the row back. One that a person had yet to decide
-- gets its whole time after the decision.
local function keeps_until(batch, s)
  if s.place or type(try('HGET', key.batch .. batch, 'sealed')) ~= 'string' then return NOW + LOOK_AGAIN end
  return number(call('HGET', key.session .. s.id, 'updated')) + RESULT_TTL
end

local function expire(most)
  for _, entry in ipairs(call('ZRANGEBYSCORE', key.leaving, '-inf', NOW, 'LIMIT', 0, most)) do
    local batch, id = string.match(entry, '^(%S+) (.*)$')
    local s = sessions.load(id)
    local kept_until = s and s.retired and keeps_until(batch, s)
    if kept_until and kept_until > NOW then
      call('ZADD', key.leaving, kept_until, entry)
    else
      if s and s.retired then lifecycle.remove(s) end
      unlist(batch, id)
    end
  end
end

return { set_clocks = set_clocks, unlist = unlist, expire = expire }
