-- Ends an open session, keeping its best draft. A final one stays as it is.
-- Arguments: id, reason, seq (only if this is still its current message)
-- Replies: ok, missing, or as from resting.find
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local s, look_up = resting.find(args.id)
if not s then return look_up or 'missing' end
if FINAL[s.status] or (args.seq and tonumber(s.seq) ~= tonumber(args.seq)) then return 'ok' end
verdicts.finish(s, 'cancelled', args.reason)
sessions.save(s)
return 'ok'
