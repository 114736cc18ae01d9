-- A reservation is the most that one model call can cost. It is stored as "tokens cost slot", where
-- `slot` names the model among whose calls in flight it counts.
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local USAGE = { 'calls', 'input_tokens', 'output_tokens', 'cost', 'overruns', 'unpriced_calls' }
local LOST = { unknown = true }

-- A deferred call may have outlived its session, whose `id` is then false, and `was` has it.
local function accounts(s)
  local names = { s.id and key.session .. s.id or nil }
  names[#names + 1] = s.batch and key.batch .. s.batch or nil
  names[#names + 1] = s.tenant and key.tenant .. s.tenant or nil
  return names
end

-- Turns a reservation into spend, counts the call's usage, and adds it to the history.
-- `charge` has the fields of USAGE, unknown (all that was held is spent), prompt and about.
-- Gives the tokens left over.
local function settle(s, held_tokens, held_cost, model, charge)
  local used, tokens, cost = {}, number(charge.input_tokens) + number(charge.output_tokens), number(charge.cost)
  for _, field in ipairs(USAGE) do
    if number(charge[field]) ~= 0 then used[field] = tonumber(charge[field]) end
  end
  if charge.unknown then
    tokens, cost = held_tokens, held_cost
    used.lost_calls, used.lost_tokens, used.lost_cost = 1, tokens, cost
  end
  for _, account in ipairs(accounts(s)) do
    hashes.add(account, 'held_tokens', -held_tokens)
    hashes.add(account, 'held_cost', -held_cost)
    hashes.add(account, 'spent_tokens', tokens)
    hashes.add(account, 'spent_cost', cost)
    for field, amount in pairs(used) do hashes.add(account, field, amount) end
  end
  if not next(used) then return held_tokens end

  local entry = { 'model', model, 'prompt', charge.prompt or false, 'detail', charge.about or false }
  for field, amount in pairs(used) do
    hashes.add(key.stats, field .. ':' .. s.job, amount)
    entry[#entry + 1], entry[#entry + 2] = field, whole(amount)
  end
  unsaved.log(s.was or s, 'call', entry)
  if s.batch then unsaved.mark(key.batch .. s.batch) end
  if s.tenant then unsaved.mark(key.tenant .. s.tenant) end
  return held_tokens - tokens
end

-- Settles a reservation of the run. Gives the lines that may now move and the tokens left over, or nil if
-- it was released before.
local function release(s, hold, charge)
  local stored = call('HGET', key.holds .. s.id, hold)
  if not stored then return nil end
  call('HDEL', key.holds .. s.id, hold)
  local held_tokens, held_cost, slot = string.match(stored, '^(%d+) (%d+) (.*)$')
  local spare = settle(s, tonumber(held_tokens), tonumber(held_cost), slot, charge)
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
    for _, line in ipairs(release(s, hold, LOST)) do
      if call('EXISTS', key.line .. line) == 1 then due_by('l:' .. line, NOW) end
    end
  end
  sessions.set(s, 'holds', false)
end

return {
  accounts = accounts,
  settle = settle,
  release = release,
  forfeit_holds = forfeit_holds,
}
