-- Saves work in the middle of a run: checkpoints, events, and the charge for a model call.
-- A reply and its charge are saved together, so neither can exist without the other.
-- Arguments: id, token, request, #events, an Update, and any of lib/charges.lua
-- Replies: ok, fenced
local charges = require 'lib/charges'
local sessions = require 'lib/sessions'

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
  sessions.write_checkpoints()
end
if args.reservation then charges.settle(s) end
return 'ok'
