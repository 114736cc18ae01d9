-- Gives rows their places in a batch, and starts those that are new. What a rerun does to the
-- others is revise_row.lua.
-- Arguments: id, epoch, start (how many rows came before), job, queue, overrides, trace, high_water,
--   starting (how many will run, new or again), sample, trusted,
--   #rows (id, position, origin, input, key, fingerprint, error, earlier, ...)
--   A row that is there already, and is to stay, has an empty input.
-- Replies: ok, superseded, full
local lifecycle = require 'lib/lifecycle'
local listing = require 'lib/listing'
local memory = require 'lib/memory'
local places = require 'lib/places'
local retired = require 'lib/retired'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local batch = key.batch .. args.id
local state = call('HMGET', batch, 'epoch', 'loaded')
if state[1] ~= args.epoch then return 'superseded' end
if number(state[2]) > tonumber(args.start) then return 'ok' end -- a replay

local WORDS, size = 8, 0
for i = 4, #args.rows, WORDS do size = size + #args.rows[i] end
if not memory.admits(tonumber(args.starting), size, true) then
  hashes.set(batch, 'refused', args.start)
  return 'full'
end

local function keep(s, position, origin)
  local moved = number(s.row) ~= tonumber(position) or s.sampled ~= (args.sample or false)
  sessions.set(s, 'retired', false)
  sessions.set(s, 'origin', origin)
  sessions.set(s, 'row', position)
  sessions.set(s, 'sampled', args.sample)
  local stranded = s.place == 'queue' and s.lane ~= args.queue .. BULK
  if stranded or (moved and s.place == 'backlog') or s.reason == 'max_steps' then places.make_ready(s) end
  sessions.save(s, false)
end

for i = 1, #args.rows, WORDS do
  local id, position, origin, input, row_key, fingerprint, problem, earlier = unpack(args.rows, i, i + WORDS - 1)
  local s = call('EXISTS', key.session .. id) == 1 and sessions.load(id)
  local listed = s and not s.retired
  if s and s.retired then retired.unlist(args.id, id) end
  if input ~= '' then
    s = lifecycle.create(id, s)
    sessions.set_all(s, { 'batch', args.id, 'row', position, 'key', row_key, 'input', input,
      'fingerprint', fingerprint, 'origin', origin, 'error', problem, 'earlier', earlier })
    sessions.set(s, 'overrides', args.overrides)
    sessions.set(s, 'trusted', args.trusted)
    sessions.set(s, 'sampled', args.sample)
    if problem == '' then places.make_ready(s) else verdicts.finish(s, 'failed', 'invalid_input', '0') end
    sessions.save(s)
  elseif s then
    keep(s, position, origin)
  end
  -- A sample leaves the order of the rows as it is.
  if s and not (listed and args.sample) then listing.place(args.id, id, args.epoch * WORD + position, listed) end
end
call('HSET', batch, 'loaded', args.start + #args.rows / WORDS)
return 'ok'
