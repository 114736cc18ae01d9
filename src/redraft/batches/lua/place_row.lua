-- Gives a row that is there already its place in a submit's input, or takes it out.
-- Arguments: those of lib/rows.lua, id, and one of: position and origin; #row (a NewRow that takes its place);
--   leaves (the input no longer has it, so it is retired: it leaves the counts and the export)
-- Replies: ok, over, or as from resting.find
local batches = require 'lib/batches'
local places = require 'lib/places'
local resting = require 'lib/resting'
local rows = require 'lib/rows'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

if not rows.is_pending() then return 'over' end
local s, look_up = resting.find(args.id)
if look_up then return look_up end
if args.row then
  rows.start(args.row, 1, s)
elseif s and args.leaves then
  if s.reason ~= 'review' then batches.close_row(s, 'caller') end
  sessions.set(s, 'retired', 1)
  if FINAL[s.status] then
    places.unlist(s)
    verdicts.start_expiry(s)
  end
  sessions.save(s, false)
elseif s then
  local moved = number(s.row) ~= tonumber(args.position) or s.sampled ~= (args.sample or false)
  sessions.set_all(s, { 'retired', '', 'kept_until', '', 'origin', args.origin, 'row', args.position })
  sessions.set(s, 'sampled', args.sample)
  local stranded = s.place == 'queue' and s.lane ~= args.queue .. BULK
  if stranded or (moved and s.place == 'backlog') or s.reason == 'max_steps' then places.make_ready(s) end
  sessions.save(s, false)
end
if not args.row then rows.list_stage(s or { id = args.id, retired = true }) end
return 'ok'
