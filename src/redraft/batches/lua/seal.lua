-- Ends the loading of a batch. Rows that the new input no longer has are retired: they leave the
-- counts and the export, and lib/retired.lua says what becomes of them.
-- Arguments: id, epoch, columns, sample (as JSON: then the other rows stay, and wait),
--   unchanged (the share of the stored rows that the submit left as they were)
-- Replies: sealed, more (call again), superseded
local batches = require 'lib/batches'
local outboxes = require 'lib/outboxes'
local outcomes = require 'lib/outcomes'
local places = require 'lib/places'
local sessions = require 'lib/sessions'

local batch, rows = key.batch .. args.id, key.rows .. args.id
if call('HGET', batch, 'epoch') ~= args.epoch then return 'superseded' end

local absent = args.sample and {}
  or call('ZRANGEBYSCORE', rows, '-inf', args.epoch * WORD - 1, 'LIMIT', 0, batches.SWEEP_ROWS)
for _, id in ipairs(absent) do
  call('ZREM', rows, id)
  local s = sessions.load(id)
  if s then
    if s.reason ~= 'review' then batches.close_row(s, 'caller') end
    if FINAL[s.status] then places.unlist(s) end
    sessions.set(s, 'retired', 1)
    sessions.save(s, false)
    call('SADD', key.retired .. args.id, id)
  end
end
if #absent > 0 then return 'more' end
if tonumber(args.unchanged) < 1 and call('HEXISTS', batch, 'sealed') == 0 then
  outcomes.fade(args.id, tonumber(args.unchanged))
end
call('HSET', batch, 'sealed', 1, 'columns', args.columns)
call('HDEL', batch, 'admits')
if args.sample then call('HSET', batch, 'sample', args.sample, 'admits', 'sample') end
batches.tend(args.id)
outboxes.nudge(args.id, 'resumed')
due_by('b:' .. args.id, NOW)
return 'sealed'
