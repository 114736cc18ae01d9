-- Adds rows to a batch. A row that is there already is kept, unless it has to run again.
-- Arguments: id, epoch, start (the first row's position), job, queue, overrides, stamp,
--   trace, high_water, #rows (id, key, input, fingerprint, origin, error, format, ...)
-- Replies: { ok, rows started, rows kept, rows changed, problems }, { superseded }, { full }
local lifecycle = require 'lib/lifecycle'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local batch, rows = key.batch .. args.id, key.rows .. args.id
local state = call('HMGET', batch, 'epoch', 'loaded')
if state[1] ~= args.epoch then return { 'superseded' } end
if number(state[2]) > tonumber(args.start) then return { 'ok', 0, 0, 0, {} } end -- a replay
if lifecycle.memory_is_short() then return { 'full' } end

local WORDS = 7
local RUN_AGAIN = { failed = true, cancelled = true, expired = true }
local base = args.epoch * WORD
local started, kept, changed, problems = 0, 0, 0, {}

local function still_good(s, fingerprint)
  if s.damaged or s.fingerprint ~= fingerprint or RUN_AGAIN[s.status] then return false end
  if s.reason == 'approved' or s.status == 'rejected' then return true end -- a person decided
  local stamp = call('HGET', key.session .. s.id, 'stamp')
  return not stamp or not args.stamp or stamp == args.stamp
end

local function keep(s, position, origin)
  sessions.set(s, 'retired', false)
  sessions.set(s, 'origin', origin)
  sessions.set(s, 'overrides', args.overrides)
  local moved = number(s.row) ~= position
  sessions.set(s, 'row', position)
  local stranded = s.place == 'queue' and s.lane ~= args.queue .. BULK
  if stranded or (moved and s.place == 'backlog') or s.reason == 'max_steps' then places.make_ready(s) end
  kept = kept + 1
end

for i = 1, #args.rows, WORDS do
  local id, row_key, input, fingerprint, origin, problem, format = unpack(args.rows, i, i + WORDS - 1)
  local position = args.start + (i - 1) / WORDS
  if number(call('ZSCORE', rows, id)) >= base then
    if row_key ~= '' and problem == '' then
      problem = origin .. ": the key '" .. row_key .. "' was already used at "
        .. (call('HGET', key.session .. id, 'origin') or 'an earlier row') .. '.'
    end
    id = id .. '-' .. (call('HINCRBY', key.repeats .. args.id, id, 1) + 1)
  end
  local s = sessions.load(id)
  if s and s.retired then call('SREM', key.retired .. args.id, id) end
  if s and problem == '' and still_good(s, fingerprint) then
    keep(s, position, origin)
  else
    if s and problem == '' and not RUN_AGAIN[s.status] then changed = changed + 1 end
    s = lifecycle.create(id, s)
    sessions.set_all(s, { 'batch', args.id, 'row', position, 'key', row_key, 'input', input,
      'fingerprint', fingerprint, 'origin', origin, 'error', problem })
    sessions.set(s, 'overrides', args.overrides)
    if problem == '' then
      places.make_ready(s)
      started = started + 1
    else
      verdicts.finish(s, 'failed', 'invalid_input', '0')
      problems[#problems + 1] = problem
    end
  end
  sessions.raise_format(s, format)
  sessions.save(s)
  call('ZADD', rows, base + position, id)
end
call('HSET', batch, 'loaded', args.start + #args.rows / WORDS)
return { 'ok', started, kept, changed, problems }
