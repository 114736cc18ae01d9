-- Admits one model call under the budgets and the fleet's rate limits, and holds its highest cost.
-- Arguments: id, token, hold, model, input (tokens), output (wanted), least_output, fixed_cost,
--   output_price, priced, max_tokens, max_cost, request_pace, token_pace, in_flight, force
-- Replies: { ok, output tokens granted }, { wait, line }, { cooling, time left }, { over },
--   { paused }, { unpriced }, { fenced }
local holds = require 'lib/holds'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local BURST = 250
local input, fixed_cost, price = tonumber(args.input), tonumber(args.fixed_cost), tonumber(args.output_price)

local s = sessions.load(args.id)
if not sessions.owns_lease(s) then return { 'fenced' } end
local earlier = call('HGET', key.holds .. s.id, args.hold)
if earlier then return { 'ok', string.match(earlier, '^%d+') - input } end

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

local function wait(line, time)
  waiting_lines.join(s, line, time)
  sessions.save(s)
  return { 'wait', line }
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
      return wait('budget:' .. a.id)
    end
  end
  return nil, output
end

-- Each limit is a clock that a call pushes forward. A call may start when no clock runs ahead.
local function check_rate(tokens)
  local rate, model = key.rate .. args.model, args.model
  local v = call('HMGET', rate, 'cool_until', 'requests_at', 'tokens_at')
  if number(v[1]) > NOW then return { 'cooling', v[1] - NOW } end
  if args.in_flight and number(call('HGET', key.in_flight, model)) >= tonumber(args.in_flight) then
    return wait('slot:' .. model)
  end
  if not args.request_pace and not args.token_pace then return nil end
  local requests_at, tokens_at = math.max(NOW, number(v[2])), math.max(NOW, number(v[3]))
  local request_span, token_span = number(args.request_pace), number(args.token_pace) * tokens
  local early = math.max(requests_at, tokens_at) - NOW - BURST
  if early > 0 then
    call('HSET', key.pace, 'rate:' .. model, math.max(request_span, token_span, 0.01))
    return wait('rate:' .. model, math.ceil(early))
  end
  call('HSET', rate, 'requests_at', requests_at + request_span, 'tokens_at', tokens_at + token_span)
  call('PEXPIRE', rate, math.ceil(math.max(request_span, token_span)) + BURST + 1000)
end

local output = tonumber(args.output)
if not args.force then
  local refusal
  refusal, output = check_budgets(output)
  refusal = refusal or check_rate(input + output)
  if refusal then return refusal end
end

local tokens, cost = input + output, fixed_cost + math.ceil(output * price)
local slot = args.in_flight and not args.force and args.model or ''
call('HSET', key.holds .. s.id, args.hold, string.format('%.0f %.0f %s', tokens, cost, slot))
for _, name in ipairs(holds.accounts(s)) do
  holds.add_to(name, 'held_tokens', tokens)
  holds.add_to(name, 'held_cost', cost)
end
if slot ~= '' then call('HINCRBY', key.in_flight, slot, 1) end
call('HSET', key.session .. s.id, 'holds', 1)
return { 'ok', output }
