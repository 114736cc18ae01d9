-- Applies a person's or a caller's change: an answer, a review, a draft, a move, a new round.
-- It is refused unless the session is as the caller read it, so of two at once only one wins.
-- A run that is under way loses its lease.
-- Arguments: id, version, request, updated_at, #drafts, audit (how its inbox entry starts),
--   #decision (its entry in the history), and a Change
-- Replies: ok, changed, or as from resting.find
local changes = require 'lib/changes'
local lifecycle = require 'lib/lifecycle'
local places = require 'lib/places'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'

local s, look_up = resting.find(args.id)
if look_up then return look_up end
if s and s.request == args.request then return 'ok' end -- a replay after a lost reply
if not s or s.version ~= args.version then return 'changed' end

if args.decision then
  unsaved.log(s, 'decision', args.decision)
  sessions.set(s, 'decided', NOW)
end
verdicts.end_post_steps(s)
if FINAL[s.status] then lifecycle.reopen(s) end
if args.drafts and call('EXISTS', key.drafts .. s.id) == 0 then
  call('RPUSH', key.drafts .. s.id, unpack(args.drafts))
end
changes.apply(s)
if args.audit then places.list_in_inbox(s, args.audit) end
sessions.set(s, 'version', args.request)
sessions.set(s, 'request', args.request)
sessions.save(s, args.updated_at)
return 'ok'
