-- Admits one model call under the budgets and the fleet's rate limits, and holds its highest cost.
-- Arguments: id, token, hold, model, input (tokens), output (wanted), least_output, fixed_cost,
--   output_price, priced, max_tokens, max_cost, request_pace, token_pace, in_flight, force,
--   has_fallback (it will not wait for a model that is down), optional (its batch need not pause for it)
-- Replies: { ok, output tokens granted, now, calls in flight, its number, time until its turn, review },
--   { wait, line, cause, why }, { over, whose budget }, { paused }, { unpriced }, { fenced }
local holds = require 'lib/holds'
local pacing = require 'lib/pacing'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local input, fixed_cost, price = tonumber(args.input), tonumber(args.fixed_cost), tonumber(args.output_price)

local s = sessions.caller()
if not s then return { 'fenced' } end
local earlier = call('HGET', key.holds .. s.id, args.hold)
if earlier then return { 'ok', string.match(earlier, '^%d+') - input, NOW, 1, 0, 0, 1 } end

local SPEND = { 'spent_tokens', 'spent_cost', 'held_tokens', 'held_cost' }
local TERMS = { 'max_tokens', 'max_cost', 'state' }

-- Nil if it has no cap.
local function account(name, id, terms)
  if not (terms.max_tokens or terms.max_cost) then return nil end
  local v = hashes.read(name, SPEND)
  return {
    id = id, tokens = number(v.spent_tokens), cost = number(v.spent_cost),
    held_tokens = number(v.held_tokens), held_cost = number(v.held_cost),
    max_tokens = tonumber(terms.max_tokens or ''), max_cost = tonumber(terms.max_cost or ''),
  }
end

-- The most output tokens that the account can pay for, on top of the given spend.
local function affordable(a, tokens, cost)
  local most = a.max_tokens and a.max_tokens - tokens - input or math.huge
  if not a.max_cost then return most end
  local left = a.max_cost - cost - fixed_cost
  if left < 0 then return -1 end
  return price > 0 and math.min(most, math.floor(left / price)) or most
end

local function wait(line, time, cause, why)
  local whole = sessions.load(s.id)
  waiting_lines.join(whole, line, time)
  sessions.save(whole)
  return { 'wait', line, cause, why or '' }
end

local function check_budgets(output)
  local terms = s.batch and hashes.read(key.batch .. s.batch, TERMS)
  if terms and terms.state ~= 'running' and not s.wrapping then return { 'paused' } end
  local own = account(key.session .. s.id, s.id, args)
  local capped = { own }
  capped[#capped + 1] = terms and account(key.batch .. s.batch, s.batch, terms) or nil
  for _, a in ipairs(capped) do
    if a.max_cost and not args.priced then return { 'unpriced' } end
    output = math.min(output, affordable(a, a.tokens, a.cost))
    if output < tonumber(args.least_output) then
      if a == own or s.wrapping then return { 'over', 'own' } end
      if args.optional then return { 'over', 'batch' } end
      verdicts.pause_batch(s.batch, 'budget', 'What is left of the budget cannot pay for another call.')
      return { 'paused' }
    end
  end
  for _, a in ipairs(capped) do
    if output > affordable(a, a.tokens + a.held_tokens, a.cost + a.held_cost) then
      return wait('budget:' .. a.id, nil, 'budget')
    end
  end
  return nil, output
end

local function check_pace(tokens)
  local line, time, cause, why = pacing.refusal(args.model, tokens)
  if not line then return nil end
  if cause == 'down' and args.has_fallback then return { 'wait', line, cause, why or '' } end
  return wait(line, time, cause, why)
end

local output = tonumber(args.output)
if not args.force then
  local refusal
  refusal, output = check_budgets(output)
  refusal = refusal or check_pace(input + output)
  if refusal then return refusal end
end

local tokens, cost = input + output, fixed_cost + math.ceil(output * price)
call('HSET', key.holds .. s.id, args.hold, string.format('%.0f %.0f %s', tokens, cost, args.model))
for _, name in ipairs(holds.accounts(s)) do
  hashes.add(name, 'held_tokens', tokens)
  hashes.add(name, 'held_cost', cost)
end
local crowd = args.model ~= '' and hashes.count(key.in_flight, args.model, 1) or 1
hashes.set(key.session .. s.id, 'holds', '1')
return { 'ok', output, NOW, crowd, pacing.admit(args.model, tokens) }
