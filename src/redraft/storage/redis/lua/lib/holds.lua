-- A reservation is the most that one model call can cost. It is stored as "tokens cost slot", where
-- `slot` names the model among whose calls in flight it counts.
local sessions = require 'lib/sessions'

local USAGE = { 'calls', 'input_tokens', 'output_tokens', 'cost', 'overruns', 'unpriced_calls' }

-- A deferred call may have outlived its session, whose id is then false.
local function accounts(s)
  local names = { s.id and key.session .. s.id or nil }
  names[#names + 1] = s.batch and key.batch .. s.batch or nil
  names[#names + 1] = s.tenant and key.tenant .. s.tenant or nil
  return names
end

-- Adds to the usage of the session, its batch or tenant, and its job.
local function count(s, field, amount)
  if amount == 0 then return end
  if s.id then hashes.add(key.session .. s.id, field, amount) end
  if s.batch then hashes.add(key.batch .. s.batch, field, amount) end
  if s.tenant then hashes.add(key.tenant .. s.tenant, field, amount) end
  hashes.add(key.stats, field .. ':' .. s.job, amount)
end

-- The bill among the arguments: calls, input_tokens, output_tokens, cost, overruns, unpriced_calls, unknown.
-- Gives its tokens and its cost, or nil if they are not known.
local function billed()
  if args.unknown then return nil end
  return number(args.input_tokens) + number(args.output_tokens), number(args.cost)
end

local function count_bill(s)
  for _, field in ipairs(USAGE) do count(s, field, number(args[field])) end
end

-- Turns what was held into spend: the given amounts, or all of it if they are not known.
-- Gives the tokens left over.
local function spend(s, held_tokens, held_cost, tokens, cost)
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
  return held_tokens - tokens
end

-- Spends a reservation of the run. Gives the lines that may now move and the tokens left over, or nil if
-- it was released before.
local function release(s, hold, tokens, cost)
  local stored = call('HGET', key.holds .. s.id, hold)
  if not stored then return nil end
  call('HDEL', key.holds .. s.id, hold)
  local held_tokens, held_cost, slot = string.match(stored, '^(%d+) (%d+) (.*)$')
  local spare = spend(s, tonumber(held_tokens), tonumber(held_cost), tokens, cost)
  local lines = { 'budget:' .. s.id, s.batch and 'budget:' .. s.batch or nil }
  if s.tenant then lines[#lines + 1] = 'budget:tenant:' .. s.tenant end
  if slot ~= '' then
    if hashes.count(key.in_flight, slot, -1) <= 0 then call('HDEL', key.in_flight, slot) end
    lines[#lines + 1] = 'slot:' .. slot
  end
  return lines, spare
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

return {
  accounts = accounts,
  billed = billed,
  count_bill = count_bill,
  spend = spend,
  release = release,
  forfeit_holds = forfeit_holds,
}
