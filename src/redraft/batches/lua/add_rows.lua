-- Ends one chunk of a submit: starts its new rows, and notes how far the submit has come.
-- Arguments: those of lib/rows.lua, after, through (the chunk's last position), #rows (each a NewRow)
-- Replies: ok, over (the submit is no longer being applied)
local memory = require 'lib/memory'
local rows = require 'lib/rows'

local WORDS, batch = 9, key.batch .. args.batch

memory.look()
if not rows.is_pending() then return 'over' end
if args.row_token then
  for i = 1, #args.rows, WORDS do
    local is_replay = call('HEXISTS', key.session .. args.row_id, 'stage:' .. args.rows[i]) == 1
    if not (is_replay and call('EXISTS', key.session .. args.rows[i]) == 1) then rows.start(args.rows, i) end
  end
  return 'ok'
end
if tonumber(call('HGET', batch, 'applied')) >= tonumber(args.through) then return 'ok' end -- a replay
for i = 1, args.rows and #args.rows or 0, WORDS do rows.start(args.rows, i) end
call('HSET', batch, 'applied', args.through)
return 'ok'
