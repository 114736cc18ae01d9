-- Takes the lease on a session for one run.
-- Arguments: id, seq, token, lease, drafts
-- Replies: { record, checkpoints }, or why there is nothing to run: stale, batch_paused, closed, unchecked,
--   posting, full, corrupt
local batches = require 'lib/batches'
local memory = require 'lib/memory'
local places = require 'lib/places'
local records = require 'lib/records'
local sessions = require 'lib/sessions'
local turns = require 'lib/turns'
local verdicts = require 'lib/verdicts'

local FULL_RETRY, POSTING_RETRY, UNCHECKED_RETRY = 3000, 100, 200

local function refuse(s, why)
  sessions.save(s)
  return why
end

memory.look()
local s = sessions.load(args.id)
if not sessions.owns_lease(s) then -- else this is a replay after a lost reply
  if not s then return 'stale' end
  if s.damaged and not FINAL[s.status] then
    verdicts.fail_as_corrupt(s)
    return refuse(s, 'corrupt')
  end
  if s.place ~= 'queue' or tonumber(s.seq) ~= tonumber(args.seq) then return 'stale' end
  if s.batch and not s.wrapping then
    local b = hashes.read(key.batch .. s.batch, { 'state', 'reason', 'deadline', 'admits', 'epoch' })
    if b.admits == 'sample' and s.sampled ~= b.epoch then sessions.set(s, 'sampled', false) end
    -- A pipeline's row calls no model, and must show what its stages have finished.
    local is_paused = b.state == 'paused' and s.job ~= PIPELINE
    if b.state == 'stopping' or batches.past_deadline(b) then
      batches.close_row(s, b.state == 'stopping' and b.reason or 'deadline')
      return refuse(s, 'closed')
    elseif is_paused or b.admits == 'none' or (b.admits == 'sample' and not s.sampled) then
      places.make_ready(s)
      return refuse(s, 'batch_paused')
    end
  end
  if s.stage and not s.wrapping and call('HEXISTS', key.session .. places.row_of(s), 'unchecked') == 1 then
    local row = sessions.load(places.row_of(s))
    if row.place ~= 'lease' then places.advance(row) end
    places.sleep(s, UNCHECKED_RETRY, 'stages')
    return refuse(s, 'unchecked')
  end
  if s.wrapping and call('EXISTS', key.posting .. s.id) == 1 then
    places.sleep(s, POSTING_RETRY)
    return refuse(s, 'posting')
  end
  -- A session that has begun frees its memory by ending, unless the database cannot take it.
  local may_free = s.attempts and not hashes.read(key.database, { 'problem' }).problem
  if is_full() and not (s.wrapping or may_free) then
    if s.batch then places.make_ready(s) end
    if s.spilled then return refuse(s, 'full') end -- which makes room
    places.sleep(s, FULL_RETRY, 'outage')
    sessions.set(s, 'error', memory.FULL)
    if s.batch then hashes.set(key.batch .. s.batch, 'holdup', memory.FULL) end
    return refuse(s, 'full')
  end
  places.leave(s)
  sessions.set(s, 'place', 'lease')
  sessions.set(s, 'token', args.token)
  if s.job == PIPELINE then sessions.set(s, 'awake', '-') end -- this run reads all the news so far
  places.set_status(s, 'running', false)
  sessions.save(s)
  if s.tenant and not s.batch then turns.keep_fed(s.queue) end
end
call('ZADD', key.due, NOW + args.lease, s.id)

local record, checkpoints = records.read(s.id, tonumber(args.drafts)), try('HGETALL', key.checkpoints .. s.id)
local log = try('LLEN', key.events .. s.id)
if checkpoints.err or record.damaged or type(log) == 'table' then
  verdicts.fail_as_corrupt(s)
  return refuse(s, 'corrupt')
end
return { record, weighed(checkpoints) }
