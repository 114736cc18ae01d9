-- A hold is the most that one model call can cost. It is stored as "tokens cost slot", where
-- `slot` names the model if the call counts against that model's limit on calls in flight.
local sessions = require 'lib/sessions'

local function accounts(s)
  return { key.session .. s.id, s.batch and key.batch .. s.batch or nil }
end

local function add_to(account, field, amount)
  if amount ~= 0 then call('HINCRBY', account, field, amount) end
end

-- Turns a hold into spend: the given amounts, or all of it if they are not known.
-- Gives the lines that may now move and the tokens left over, or nil if it was released before.
local function release(s, hold, tokens, cost)
  local stored = call('HGET', key.holds .. s.id, hold)
  if not stored then return nil end
  call('HDEL', key.holds .. s.id, hold)
  local held_tokens, held_cost, slot = string.match(stored, '^(%d+) (%d+) (.*)$')
  held_tokens, held_cost = tonumber(held_tokens), tonumber(held_cost)
  tokens, cost = tokens or held_tokens, cost or held_cost
  for _, account in ipairs(accounts(s)) do
    add_to(account, 'held_tokens', -held_tokens)
    add_to(account, 'held_cost', -held_cost)
    add_to(account, 'spent_tokens', tokens)
    add_to(account, 'spent_cost', cost)
  end
  local lines = { 'budget:' .. s.id, s.batch and 'budget:' .. s.batch or nil }
  if slot ~= '' then
    if call('HINCRBY', key.in_flight, slot, -1) <= 0 then call('HDEL', key.in_flight, slot) end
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

return { accounts = accounts, add_to = add_to, release = release, forfeit_holds = forfeit_holds }
