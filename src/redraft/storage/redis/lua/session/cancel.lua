-- Ends an open session, keeping its best draft. A final one stays as it is.
-- Arguments: id, reason, seq (only if this is still its current message)
-- Replies: ok, missing
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local s = sessions.load(args.id)
if not s then return 'missing' end
if FINAL[s.status] or (args.seq and tonumber(s.seq) ~= tonumber(args.seq)) then return 'ok' end
verdicts.finish(s, 'cancelled', args.reason)
sessions.save(s)
return 'ok'
