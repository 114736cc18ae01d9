-- Admits one model call under the budgets and the fleet's rate limits, and holds its highest cost.
-- Arguments: id, token, hold, model, those of lib/budgets.lua, request_pace, token_pace, in_flight,
--   force, has_fallback (it will not wait for a model that is down)
-- Replies: { ok, output tokens granted, now, calls in flight, its number, time until its turn, review },
--   { wait, line, cause, why }, { over, whose budget }, { paused }, { unpriced }, { fenced }
local budgets = require 'lib/budgets'
local pacing = require 'lib/pacing'
local sessions = require 'lib/sessions'
local waiting_lines = require 'lib/waiting_lines'

local s, input = sessions.caller(), tonumber(args.input)
if not s then return { 'fenced' } end
local earlier = call('HGET', key.holds .. s.id, args.hold)
if earlier then return { 'ok', string.match(earlier, '^%d+') - input, NOW, 1, 0, 0, 1 } end

local function check_pace(tokens)
  local line, time, cause, why = pacing.refusal(args.model, tokens)
  if not line then line, cause = waiting_lines.to_go_through(s, args.model), 'rate' end
  if not line then return nil end
  if cause == 'down' and args.has_fallback then return { 'wait', line, cause, why or '' } end
  return budgets.wait(s, line, time, cause, why)
end

local output = tonumber(args.output)
if not args.force then
  local refusal
  refusal, output = budgets.check(s, output)
  refusal = refusal or check_pace(input + output)
  if refusal then return refusal end
end

if s.turn then call('HDEL', key.session .. s.id, 'turn') end
local tokens, cost = budgets.hold(s, output)
call('HSET', key.holds .. s.id, args.hold, string.format('%.0f %.0f %s', tokens, cost, args.model))
local crowd = args.model ~= '' and hashes.count(key.in_flight, args.model, 1) or 1
hashes.set(key.session .. s.id, 'holds', '1')
return { 'ok', output, NOW, crowd, pacing.admit(args.model, tokens) }
