-- What the scripts that apply a submit share. Arguments: batch, epoch, job, queue, overrides, trace,
--   sample (the epoch again, if only this submit's rows may run), trusted, template, tenant
-- The run of a pipeline's row writes its stages with them too. It adds stage, row_id and row_token (its lease).
local lifecycle = require 'lib/lifecycle'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local OF_THE_SUBMIT = { 'epoch', 'pending', 'applied' }

-- With the argument `after`, the rows up to that position must be there. Redis may have lost some.
local function is_pending()
  if args.row_token then return call('HGET', key.session .. args.row_id, 'token') == args.row_token end
  local b = hashes.read(key.batch .. args.batch, OF_THE_SUBMIT)
  return b.epoch == args.epoch and b.pending and (not args.after or tonumber(b.applied) >= tonumber(args.after))
end

-- A pipeline's row has a field for each session of its stages, so that none is ever lost to it.
local function list_stage(s)
  if not args.row_token then return end
  local row, field = key.session .. args.row_id, 'stage:' .. s.id
  if s.retired then call('HDEL', row, field) else call('HSET', row, field, 1) end
end

-- Starts a row, in place of any `old` one. `row` is a NewRow of batches/store.py, from word `i` on.
local function start(row, i, old)
  local id, position, origin, input, row_key, fingerprint, problem, previous, earlier = unpack(row, i, i + 8)
  local s = lifecycle.create(id, old)
  sessions.set_all(s, { 'batch', args.batch, 'row', position, 'key', row_key, 'input', input,
    'fingerprint', fingerprint, 'origin', origin, 'error', problem, 'earlier_work', earlier })
  for _, field in ipairs({ 'overrides', 'trusted', 'template', 'stage' }) do sessions.set(s, field, args[field]) end
  sessions.set(s, 'sampled', args.sample)
  if previous ~= '' then sessions.keep_previous(s, previous) end
  if problem == '' then places.make_ready(s) else verdicts.finish(s, 'failed', 'invalid_input', '0') end
  sessions.save(s)
  list_stage(s)
  return s
end

return { is_pending = is_pending, start = start, list_stage = list_stage }
