-- Has a session's post steps run again now: those that have yet to succeed, or else all.
-- Arguments: id
-- Replies: ok, missing, open, none (there is no post step to run), or as from resting.find
local deliveries = require 'lib/deliveries'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'

local s, look_up = resting.find(args.id)
if not s then return look_up or 'missing' end
local is_owed = deliveries.is_owed(s)
if not (FINAL[s.status] or (s.status == 'paused' and is_owed)) then return 'open' end
if s.delivery == 'pending' then return 'ok' end
local posts = deliveries.posts_of(s)
local was_never_read = s.batch and s.reason == 'invalid_input' and not s.delivery
if not is_owed and (not posts or posts == '0' or was_never_read) then return 'none' end
if is_owed then deliveries.resume(s) else deliveries.start(s, 'result') end
sessions.save(s, false)
return 'ok'
