-- Deletes a session and everything of it.
-- Arguments: id, force (even if it is still open)
-- Replies: ok, missing, open
local lifecycle = require 'lib/lifecycle'
local retired = require 'lib/retired'
local sessions = require 'lib/sessions'

local s = sessions.load(args.id)
if not s then return 'missing' end
if not args.force and not s.damaged and (not FINAL[s.status] or s.wrapping == 'yes') then return 'open' end
lifecycle.remove(s)
if s.batch then
  call('ZREM', key.rows .. s.batch, s.id)
  retired.unlist(s.batch, s.id)
end
sessions.announce(s.id, 'settled')
return 'ok'
