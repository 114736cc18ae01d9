-- Admits one model call under the budgets and the fleet's rate limits, and holds its highest cost.
-- Arguments: id, token, hold, model, input (tokens), output (wanted), least_output, fixed_cost,
--   output_price, priced, max_tokens, max_cost, request_pace, token_pace, in_flight, force,
--   has_fallback (it will not wait for a model that is down)
-- Replies: { ok, output tokens granted, now, calls in flight, its number, time until its turn, review },
--   { wait, line, cause, why }, { over }, { paused }, { unpriced }, { fenced }
local holds = require 'lib/holds'
local pacing = require 'lib/pacing'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local input, fixed_cost, price = tonumber(args.input), tonumber(args.fixed_cost), tonumber(args.output_price)

local s = sessions.load(args.id)
if not sessions.owns_lease(s) then return { 'fenced' } end
local earlier = call('HGET', key.holds .. s.id, args.hold)
if earlier then return { 'ok', string.match(earlier, '^%d+') - input, NOW, 1, 0, 0, 1 } end

local function account(name, id, max_tokens, max_cost)
  local v = call('HMGET', name,
    'spent_tokens', 'spent_cost', 'held_tokens', 'held_cost', 'max_tokens', 'max_cost', 'state')
  return {
    id = id, tokens = number(v[1]), cost = number(v[2]), held_tokens = number(v[3]), held_cost = number(v[4]),
    max_tokens = tonumber(max_tokens or v[5] or ''), max_cost = tonumber(max_cost or v[6] or ''), state = v[7],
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
  waiting_lines.join(s, line, time)
  sessions.save(s)
  return { 'wait', line, cause, why or '' }
end

local function check_budgets(output)
  local own = account(key.session .. s.id, s.id, args.max_tokens, args.max_cost)
  local batch = s.batch and account(key.batch .. s.batch, s.batch) or nil
  if batch and batch.state ~= 'running' and not s.wrapping then return { 'paused' } end
  for _, a in ipairs({ own, batch }) do
    if a.max_cost and not args.priced then return { 'unpriced' } end
    output = math.min(output, affordable(a, a.tokens, a.cost))
    if output < tonumber(args.least_output) then
      if a == own or s.wrapping then return { 'over' } end
      verdicts.pause_batch(s.batch, 'budget', 'What is left of the budget cannot pay for another call.')
      return { 'paused' }
    end
  end
  for _, a in ipairs({ own, batch }) do
    if output > affordable(a, a.tokens + a.held_tokens, a.cost + a.held_cost) then
      return wait('budget:' .. a.id, nil, 'budget')
    end
  end
  return nil, output
end

local function check_pace(pace, tokens)
  local line, time, cause = pacing.refusal(pace, tokens)
  if not line then return nil end
  if cause == 'down' and args.has_fallback then return { 'wait', line, cause, pace.why or '' } end
  return wait(line, time, cause, pace.why)
end

local output, pace = tonumber(args.output), pacing.load(args.model)
if not args.force then
  local refusal
  refusal, output = check_budgets(output)
  refusal = refusal or check_pace(pace, input + output)
  if refusal then return refusal end
end

local tokens, cost = input + output, fixed_cost + math.ceil(output * price)
call('HSET', key.holds .. s.id, args.hold, string.format('%.0f %.0f %s', tokens, cost, args.model))
for _, name in ipairs(holds.accounts(s)) do
  holds.add_to(name, 'held_tokens', tokens)
  holds.add_to(name, 'held_cost', cost)
end
local crowd = args.model ~= '' and call('HINCRBY', key.in_flight, args.model, 1) or 1
call('HSET', key.session .. s.id, 'holds', 1)
return { 'ok', output, NOW, crowd, pacing.admit(pace, tokens) }
