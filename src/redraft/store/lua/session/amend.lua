-- Applies a person's or a caller's change: an answer, a review, a draft, a move, a new round.
-- It is refused unless the session is as the caller read it, so of two at once only one wins.
-- A pass that is running loses its lease.
-- Arguments: id, version, request, and a Change
-- Replies: ok, changed
local changes = require 'lib/changes'
local lifecycle = require 'lib/lifecycle'
local sessions = require 'lib/sessions'

local s = sessions.load(args.id)
if s and s.request == args.request then return 'ok' end -- a replay after a lost reply
if not s or s.version ~= args.version then return 'changed' end

if FINAL[s.status] then lifecycle.reopen(s) end
changes.apply(s)
sessions.set(s, 'version', args.request)
sessions.set(s, 'request', args.request)
sessions.save(s)
return 'ok'
