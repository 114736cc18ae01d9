-- Carries out a Feed or a Trip (batches/feeding.py), unless the batch was stopped or started again
-- since its counters were read.
-- Arguments: id, starts (as read), and rows, most_sent, most_out and most_begun, or trip (the message)
-- Replies: the number of rows that were let in
local batches = require 'lib/batches'
local due_errors = require 'lib/due_errors'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

-- While the database takes nothing, results collect in Redis, up to so many.
local MOST_UNSAVED = 10000

local state, admits, starts, sent, running, blocked, working, begun = unpack(call('HMGET', key.batch .. args.id,
  'state', 'admits', 'starts', 'sent', 'running', 'blocked', 'working', 'begun'))
if state ~= 'running' or admits == 'none' or number(starts) ~= number(args.starts) then return 0 end
if args.trip then
  verdicts.pause_batch(args.id, 'breaker', args.trip)
  return 0
end

if call('ZCARD', key.unsaved) > MOST_UNSAVED then return 0 end

local space = args.most_sent - number(sent)
local out = number(sent) + number(running) + number(blocked) + number(working)
if args.most_out then space = math.min(space, args.most_out - out) end
local backlog, fed = key.backlog .. args.id, 0

local function let_in(command, from, to)
  if fed >= space then return end
  for _, row in ipairs(call(command, backlog, from, to, 'LIMIT', 0, space - fed)) do
    local s = sessions.load(row)
    local listed = s and s.place == 'backlog' and s.batch == args.id -- else `enqueue` leaves the entry
    if s then places.enqueue(s); sessions.save(s) end
    if not listed then call('ZREM', backlog, row) end
    fed = fed + 1
  end
end

local FORWARD = 'ZRANGEBYSCORE'
-- The stages of rows that have begun go first, so that a pipeline finishes whole rows.
let_in(FORWARD, '-inf', (places.SAMPLED_STAGE_RANK + 1) * WORD - 1)
if args.rows ~= 'sample' then let_in(FORWARD, places.STAGE_RANK * WORD, -1) end
space = math.min(space, fed + batches.room_in(args.id))
if args.most_begun then space = math.min(space, fed + args.most_begun - number(begun)) end

if args.rows == 'sample' then
  let_in(FORWARD, '-inf', (places.SAMPLE_RANK + 1) * WORD - 1)
elseif args.rows == 'first_attempts' then
  let_in(FORWARD, '-inf', WORD - 1)
else
  if args.rows == 'last' then let_in('ZREVRANGEBYSCORE', WORD / 2 - 1, '-inf') end
  if args.rows == 'retries' or args.rows == 'retries_first' then let_in('ZREVRANGEBYSCORE', '+inf', WORD) end
  let_in(FORWARD, '-inf', args.rows == 'retries' and -1 or '+inf')
end
due_errors.forget('b:' .. args.id)
return fed
