-- Gives a pipeline's row as many places under its batch's target as it wants, or as there are.
-- Arguments: id, token, wanted (the row's lines that have passed or may yet)
-- Replies: how many of its lines may go on, which is 0 if the lease is lost
local batches = require 'lib/batches'
local sessions = require 'lib/sessions'

local s = sessions.load(args.id)
if not sessions.owns_lease(s) then return 0 end
local lines = sessions.batch_counters(s).lines or {}
local own = 1 + number(lines.passed) + number(lines.paused) + number(lines.waiting)
local granted = math.min(tonumber(args.wanted), own + batches.room_in(s.batch))
if granted > own then
  sessions.set(s, 'lines', (s.lines and s.lines .. ' ' or '') .. 'waiting=' .. whole(granted - own))
  sessions.save(s, false)
end
return math.max(0, granted)
