-- Has a session copied to the database as it is now. One that Redis has lost is put back.
-- Arguments: id
-- Replies: nothing, or as from resting.find
local places = require 'lib/places'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local s, look_up = resting.find(args.id)
if not s then return look_up end
if s.damaged and not FINAL[s.status] then
  verdicts.fail_as_corrupt(s)
elseif s.batch and s.place == 'backlog' and not (s.spilled or call('ZSCORE', key.backlog .. s.batch, s.id)) then
  places.make_ready(s)
end
s.must_copy = true
sessions.save(s, false)
