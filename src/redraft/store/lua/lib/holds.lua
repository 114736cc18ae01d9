-- A hold is the most that one model call can cost. It is stored as "tokens cost slot", where
-- `slot` names the model among whose calls in flight it counts.
local sessions = require 'lib/sessions'

local function accounts(s)
  return { key.session .. s.id, s.batch and key.batch .. s.batch or nil }
end

-- Adds to the usage of the session, its batch and its job.
local function count(s, field, amount)
  if amount == 0 then return end
  hashes.add(key.session .. s.id, field, amount)
  if s.batch then hashes.add(key.batch .. s.batch, field, amount) end
  hashes.add(key.stats, field .. ':' .. s.job, amount)
end

-- Turns a hold into spend: the given amounts, or all of it if they are not known.
-- Gives the lines that may now move and the tokens left over, or nil if it was released before.
local function release(s, hold, tokens, cost)
  local stored = call('HGET', key.holds .. s.id, hold)
  if not stored then return nil end
  call('HDEL', key.holds .. s.id, hold)
  local held_tokens, held_cost, slot = string.match(stored, '^(%d+) (%d+) (.*)$')
  held_tokens, held_cost = tonumber(held_tokens), tonumber(held_cost)
  if not tokens then
    tokens, cost = held_tokens, held_cost
    count(s, 'lost_calls', 1)
    count(s, 'lost_tokens', tokens)
    count(s, 'lost_cost', cost)
  end
  for _, account in ipairs(accounts(s)) do
    hashes.add(account, 'held_tokens', -held_tokens)
    hashes.add(account, 'held_cost', -held_cost)
    hashes.add(account, 'spent_tokens', tokens)
    hashes.add(account, 'spent_cost', cost)
  end
  local lines = { 'budget:' .. s.id, s.batch and 'budget:' .. s.batch or nil }
  if slot ~= '' then
    if hashes.count(key.in_flight, slot, -1) <= 0 then call('HDEL', key.in_flight, slot) end
    lines[#lines + 1] = 'slot:' .. slot
  end
  return lines, held_tokens - tokens
end

-- The provider may have billed a call whose reply never came, so it counts in full.
local function forfeit_holds(s)
  if not s.holds then return end
  for _, hold in ipairs(call('HKEYS', key.holds .. s.id)) do
    for _, line in ipairs(release(s, hold)) do
      if call('EXISTS', key.line .. line) == 1 then due_by('l:' .. line, NOW) end
    end
  end
  sessions.set(s, 'holds', false)
end

return { accounts = accounts, count = count, release = release, forfeit_holds = forfeit_holds }
