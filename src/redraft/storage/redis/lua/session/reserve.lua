-- Admits one model call under the budgets and the fleet's rate limits, and reserves its highest cost.
-- Arguments: id, token, reservation, model, those of lib/budgets.lua, request_pace, token_pace, in_flight,
--   force, has_fallback (it will not wait for a model that is down), out_of_turn (only the caps count),
--   stay (it waits within its run, which may have other reservations)
-- Replies: { ok, output tokens granted, now, calls in flight, its number, time until its turn, review,
--   whether a batch or a tenant has a cap },
--   { wait, line, cause, why }, { over, whose budget }, { paused }, { unpriced }, { fenced }
local budgets = require 'lib/budgets'
local pacing = require 'lib/pacing'
local sessions = require 'lib/sessions'
local waiting_lines = require 'lib/waiting_lines'

local s, input = sessions.caller(), tonumber(args.input)
if not s then return { 'fenced' } end
local earlier = call('HGET', key.holds .. s.id, args.reservation)
if earlier then return { 'ok', string.match(earlier, '^%d+') - input, NOW, 1, 0, 0, 1, 0 } end

local function check_pace(tokens)
  local line, time, cause, why = pacing.refusal(args.model, tokens)
  if not line then line, cause = waiting_lines.to_go_through(s, args.model), 'rate' end
  if not line then return nil end
  if cause == 'down' and args.has_fallback then return { 'wait', line, cause, why or '' } end
  return budgets.wait(s, line, time, cause, why)
end

local output, capped = tonumber(args.output), false
if not args.force then
  local refusal
  refusal, output, capped = budgets.check(s, output, not (args.stay or args.out_of_turn))
  if not (refusal or args.out_of_turn) then refusal = check_pace(input + output) end
  if refusal then return refusal end
end

if s.turn then call('HDEL', key.session .. s.id, 'turn') end
local tokens, cost = budgets.hold(s, output)
call('HSET', key.holds .. s.id, args.reservation, string.format('%.0f %.0f %s', tokens, cost, args.model))
local crowd = args.model ~= '' and hashes.count(key.in_flight, args.model, 1) or 1
hashes.set(key.session .. s.id, 'holds', '1')
local place, delay, review = pacing.admit(args.model, tokens)
return { 'ok', output, NOW, crowd, place, delay, review, capped and 1 or 0 }
