-- Saves work in the middle of a pass: journal entries, events, and the bill for a model call.
-- A reply and its bill are saved together, so neither can exist without the other.
-- Arguments: id, token, request, #events, an Update; to settle a hold: hold, model,
--   calls, input_tokens, output_tokens, cost, unknown (keep the whole hold), cool_for
-- Replies: ok, fenced

-- Most checkpoints are one journal entry, which needs none of the rest.
if args.journal and #args.journal == 2 and not (args.fields or args.events or args.hold or args.format) then
  if redis.pcall('HGET', key.session .. args.id, 'token') ~= args.token then return 'fenced' end
  call('HSET', key.journal .. args.id, args.journal[1], args.journal[2])
  return 'ok'
end
local holds = require 'lib/holds'
local sessions = require 'lib/sessions'
local waiting_lines = require 'lib/waiting_lines'

local function cool_down(model, span)
  local rate = key.rate .. model
  if NOW + span > number(call('HGET', rate, 'cool_until')) then
    call('HSET', rate, 'cool_until', NOW + span)
    if call('PTTL', rate) < span then call('PEXPIRE', rate, span) end
  end
end

local function settle(s)
  local tokens = args.input_tokens + args.output_tokens
  local known = not args.unknown
  local lines, spare = holds.release(s, args.hold, known and tokens or nil, known and tonumber(args.cost) or nil)
  if not lines then return {} end
  for _, field in ipairs({ 'calls', 'input_tokens', 'output_tokens', 'cost' }) do
    local amount = tonumber(args[field])
    for _, account in ipairs(holds.accounts(s)) do holds.add_to(account, field, amount) end
    holds.add_to(key.stats, field .. ':' .. s.job, amount)
  end
  local rate = key.rate .. args.model
  if args.token_pace and call('HEXISTS', rate, 'tokens_at') == 1 then
    call('HINCRBYFLOAT', rate, 'tokens_at', -spare * args.token_pace)
    if call('EXISTS', key.line .. 'rate:' .. args.model) == 1 then due_by('l:rate:' .. args.model, NOW) end
  end
  return lines
end

if args.cool_for then cool_down(args.model, tonumber(args.cool_for)) end
local s = sessions.load(args.id)
if not sessions.owns_lease(s) then return 'fenced' end
sessions.update(s)
-- Requests are numbered within a pass, so a replay does not log its events again.
if args.events and number(s.logged) < tonumber(args.request) then
  for _, event in ipairs(args.events) do sessions.emit(s, event) end
  sessions.set(s, 'logged', args.request)
end
local lines = args.hold and settle(s) or {}
if next(s.changed) then sessions.save(s) end
for _, line in ipairs(lines) do
  -- A call mostly costs far less than its hold, so it makes room for more than one other.
  waiting_lines.wake(line, string.sub(line, 1, 5) == 'slot:' and 1 or 2)
end
return 'ok'
