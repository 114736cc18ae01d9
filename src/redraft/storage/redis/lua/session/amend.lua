-- Applies a person's or a caller's change: an answer, a review, a draft, a move, a new round.
-- It is refused unless the session is as the caller read it, so of two at once only one wins.
-- A run that is under way loses its lease.
-- Arguments: id, version, request, updated_at, #drafts, audit (how its inbox entry starts), high_water,
--   and a Change
-- Replies: ok, changed, full
local changes = require 'lib/changes'
local lifecycle = require 'lib/lifecycle'
local memory = require 'lib/memory'
local packing = require 'lib/packing'
local places = require 'lib/places'
local sessions = require 'lib/sessions'

memory.look()
local s = sessions.load(args.id)
if s and s.request == args.request then return 'ok' end -- a replay after a lost reply
if not s or s.version ~= args.version then return 'changed' end
local runs_again = FINAL[s.status] and not FINAL[args.status] and args.status ~= 'paused'
if runs_again and not memory.admits(1, 0, s.batch) then return 'full' end

packing.spread(s)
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
