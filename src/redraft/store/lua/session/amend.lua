-- Applies a person's or a caller's change: an answer, a review, a draft, a move, a new round.
-- It is refused unless the session is as the caller read it, so of two at once only one wins.
-- A pass that is running loses its lease.
-- Arguments: id, version, request, and a Change
-- Replies: ok, changed
local changes = require 'lib/changes'
local sessions = require 'lib/sessions'

local s = sessions.load(args.id)
if s and s.request == args.request then return 'ok' end -- a replay after a lost reply
if not s or s.version ~= args.version then return 'changed' end

if FINAL[s.status] then
  sessions.set(s, 'status', 'queued')
  sessions.set(s, 'unscored', false)
  sessions.set(s, 'wrapping', false)
  for _, prefix in ipairs({ key.session, key.attempts, key.drafts, key.events }) do
    call('PERSIST', prefix .. s.id)
  end
  call('ZREM', key.expiry, s.id)
  -- Each round has the whole of the session's own budget.
  call('HDEL', key.session .. s.id, 'spent_tokens', 'spent_cost')
end
changes.apply(s)
sessions.set(s, 'version', args.request)
sessions.set(s, 'request', args.request)
sessions.save(s)
return 'ok'
