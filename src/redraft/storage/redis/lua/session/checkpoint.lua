-- Saves work in the middle of a run: checkpoints, events, and the charge for a model call.
-- A reply and its charge are saved together, so neither can exist without the other.
-- Arguments: id, token, request, #events, an Update; to charge a call: reservation, model,
--   calls, input_tokens, output_tokens, cost, overruns, unpriced_calls, unknown (keep all of it), beyond_reservation,
--   began, withdrawn (it was never sent), token_pace, kind (of a whole reply whose length is to be noted),
--   prompt and about (for the history)
-- Replies: ok, fenced
local budgets = require 'lib/budgets'
local holds = require 'lib/holds'
local pacing = require 'lib/pacing'
local sessions = require 'lib/sessions'
local waiting_lines = require 'lib/waiting_lines'

local FADING = 0.99

local function settle(s)
  local lines, spare = holds.release(s, args.reservation, args)
  if not lines then return {} end
  if s.batch and args.beyond_reservation then budgets.pause_if_passed(s.batch) end
  if args.kind and s.batch then budgets.note_reply(key.batch .. s.batch, args.kind, args.model, FADING) end
  if args.kind and s.tenant then budgets.note_reply(key.tenant .. s.tenant, args.kind, args.model, FADING) end
  pacing.settle(args.model, spare)
  return lines
end

-- Most checkpoints change no field of the record, and need not load it.
local changes_record = args.fields or args.events or args.rescored or args.forget_scores
local s
if changes_record then
  s = sessions.load(args.id)
  if not sessions.owns_lease(s) then return 'fenced' end
  sessions.update(s)
  -- Requests are numbered within a run, so a replay does not log its events again.
  if args.events and number(s.logged) < tonumber(args.request) then
    for _, event in ipairs(args.events) do sessions.emit(s, event) end
    sessions.set(s, 'logged', args.request)
  end
  if next(s.changed) then sessions.save(s) end
else
  s = sessions.caller()
  if not s then return 'fenced' end
  sessions.write_journal()
end
for _, line in ipairs(waiting_lines.with_sessions(args.reservation and settle(s) or {})) do
  -- A call mostly costs far less than its reservation, so it makes room for more than one other.
  waiting_lines.wake(line, string.sub(line, 1, 5) == 'slot:' and 1 or 2)
end
return 'ok'
