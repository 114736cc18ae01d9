-- Puts a spilled row into Redis's part of its batch's backlog.
-- Arguments: id
-- Replies: nothing, or as from resting.find
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'

local s, look_up = resting.find(args.id)
if not (s and s.spilled) then return look_up end
call('ZADD', key.backlog .. s.batch, s.spilled, s.id)
sessions.set(s, 'spilled', false)
sessions.save(s, false)
