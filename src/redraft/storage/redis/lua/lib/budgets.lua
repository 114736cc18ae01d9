-- Whether a session's budget and its batch's or tenant's have room for the most that one call can cost.
-- Arguments: input (tokens), output (wanted), least_output, fixed_cost, output_price, priced,
--   max_tokens, max_cost, optional (its batch need not pause for it), kind (calls of one kind have
--   replies of a like length), model
local holds = require 'lib/holds'
local sessions = require 'lib/sessions'
local tenants = require 'lib/tenants'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local SPEND = { 'spent_tokens', 'spent_cost', 'held_tokens', 'held_cost', 'deferred' }
local TERMS = { 'max_tokens', 'max_cost', 'state' }
-- The part of what is left that calls in flight may hold, which is what one interruption can lose.
local IN_FLIGHT = 0.2
-- A budget that could pay for this many calls at their full output limit has no need of a lower one.
local PLENTY = 5000
local HEADROOM, FEW_REPLIES = 2, 5

-- Nil if it has no cap.
local function account(name, id, terms)
  if not (terms.max_tokens or terms.max_cost) then return nil end
  local v = hashes.read(name, SPEND)
  return {
    name = name, id = id, has_deferred = number(v.deferred) > 0,
    tokens = number(v.spent_tokens), cost = number(v.spent_cost),
    held_tokens = number(v.held_tokens), held_cost = number(v.held_cost),
    max_tokens = tonumber(terms.max_tokens or ''), max_cost = tonumber(terms.max_cost or ''),
  }
end

-- The most output tokens that the account can pay for, on top of the given spend.
local function affordable(a, tokens, cost)
  local most = a.max_tokens and a.max_tokens - tokens - args.input or math.huge
  if not a.max_cost then return most end
  local left, price = a.max_cost - cost - args.fixed_cost, tonumber(args.output_price)
  if left < 0 then return -1 end
  return price > 0 and math.min(most, math.floor(left / price)) or most
end

-- An output limit that is fitted to the account's replies of this kind, once there are `enough`.
-- The fewer there have been, the more room is left above the longest.
local function fitted(name, enough)
  local of_model = args.kind .. ':' .. args.model
  local v = call('HMGET', name, 'replies:' .. of_model, 'longest:' .. of_model, 'longest:' .. args.kind)
  local replies, longest = number(v[1]), tonumber(v[2] or v[3] or '')
  if not longest or replies < enough then return math.huge end
  local headroom = replies > 0 and HEADROOM + 6 / replies or 2 * HEADROOM
  return math.max(math.ceil(headroom * longest), tonumber(args.least_output))
end

-- Notes the length of a reply. The longest so far shrinks to the share `kept` of it, so a rare one fades.
local function note_reply(name, kind, model, kept)
  local of_model = kind .. ':' .. model
  hashes.add(name, 'replies:' .. of_model, 1)
  for _, field in ipairs({ 'longest:' .. kind, 'longest:' .. of_model }) do
    local known = number(hashes.read(name, { field })[field])
    hashes.set(name, field, string.format('%.2f', math.max(kept * known, tonumber(args.output_tokens))))
  end
end

local function has_plenty(a, output)
  local tokens, cost = args.input + output, args.fixed_cost + output * args.output_price
  return affordable(a, a.tokens + PLENTY * tokens, a.cost + PLENTY * cost) >= 0
end

-- Deferred calls are not lost in an interruption, and may hold a budget for hours.
local function holds_its_share(a)
  if a.has_deferred then return false end
  return (a.max_tokens and a.held_tokens > IN_FLIGHT * (a.max_tokens - a.tokens))
    or (a.max_cost and a.held_cost > IN_FLIGHT * (a.max_cost - a.cost))
end

-- Puts the session in a line, and gives the reply that says so.
local function wait(s, line, time, cause, why)
  local loaded = sessions.load(s.id)
  waiting_lines.join(loaded, line, time)
  sessions.save(loaded)
  return { 'wait', line, cause, why or '' }
end

-- Those that wait for the tenant's calls in flight are woken, to find the same.
local function wait_for_renewal(s, renews, will_help)
  local refusal = wait(s, tenants.spent_line(s.tenant), renews - NOW, 'spent', will_help and renews)
  waiting_lines.wake('budget:tenant:' .. s.tenant, 2, true)
  return refusal
end

-- Gives a refusal, or nil, the output tokens that are granted, and whether a batch or a tenant has a cap.
-- A `live` call would be lost in an interruption, so it keeps to a fitted limit and to the share.
local function check(s, output, live)
  local terms = s.batch and hashes.read(key.batch .. s.batch, TERMS)
  if terms and terms.state ~= 'running' and not s.wrapping then return { 'paused' } end
  local own = account(key.session .. s.id, s.id, args)
  local capped = { own }
  capped[#capped + 1] = terms and account(key.batch .. s.batch, s.batch, terms) or nil
  local renews = s.tenant and tenants.renew(s.tenant)
  if renews then
    local record = key.tenant .. s.tenant
    capped[#capped + 1] = account(record, 'tenant:' .. s.tenant, hashes.read(record, TERMS))
  end
  for _, a in ipairs(capped) do
    if a.max_cost and not args.priced then return { 'unpriced' } end
    if live and args.kind and a ~= own and not has_plenty(a, output) then
      output = math.min(output, fitted(a.name, FEW_REPLIES))
    end
    local left, least = affordable(a, a.tokens, a.cost), tonumber(args.least_output)
    if renews and a.id == 'tenant:' .. s.tenant and not s.wrapping then
      -- A reply that is cut short would be paid for again, and the next period can pay for a whole one.
      local at_best = affordable(a, 0, 0)
      if left < (at_best >= output and output or least) then return wait_for_renewal(s, renews, at_best >= least) end
    end
    output = math.min(output, left)
    if output < least then
      if a == own or s.wrapping then return { 'over', 'own' } end
      if args.optional then return { 'over', 'batch' } end
      verdicts.pause_batch(s.batch, 'budget',
        'What is left of the budget cannot pay for another call at its worst case, which each call reserves.')
      return { 'paused' }
    end
  end
  for _, a in ipairs(capped) do
    local fits = output <= affordable(a, a.tokens + a.held_tokens, a.cost + a.held_cost)
    if not fits or (live and a ~= own and holds_its_share(a)) then
      return wait(s, 'budget:' .. a.id, nil, 'budget')
    end
  end
  return nil, output, #capped > (own and 1 or 0)
end

-- Sets the call's tokens and cost aside in each account, and gives them.
local function hold(s, output)
  local tokens, cost = args.input + output, args.fixed_cost + math.ceil(output * args.output_price)
  for _, name in ipairs(holds.accounts(s)) do
    hashes.add(name, 'held_tokens', tokens)
    hashes.add(name, 'held_cost', cost)
  end
  return tokens, cost
end

-- A job's own call may use more than its reservation, or have had none.
local function pause_if_passed(batch)
  local b = call('HMGET', key.batch .. batch, 'spent_tokens', 'max_tokens', 'spent_cost', 'max_cost')
  if (b[2] and number(b[1]) > tonumber(b[2])) or (b[4] and number(b[3]) > tonumber(b[4])) then
    verdicts.pause_batch(batch, 'budget', 'Calls used more than was reserved for them, and have passed the budget.')
  end
end

return {
  wait = wait, fitted = fitted, note_reply = note_reply, check = check, hold = hold, pause_if_passed = pause_if_passed,
}
