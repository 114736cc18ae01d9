-- A batch's rows wait in its backlog, and the feeder lets a few at a time into the queue. That is
-- what makes pausing instant, puts first attempts first, and keeps an outage from touching all rows.
-- The feeder's rules are batches/feeding.py.
local outboxes = require 'lib/outboxes'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'

local FEED_PACE, SWEEP_PACE = 50, 200
local HALF_AN_HOUR = 1800000

local function past_deadline(b) return b.deadline and NOW >= tonumber(b.deadline) end

-- Ends one row of a batch that was cancelled or has reached its deadline.
local function close_row(s, reason)
  if FINAL[s.status] then return end
  if reason ~= 'deadline' then
    verdicts.finish(s, 'cancelled', 'caller')
  elseif s.reason ~= 'review' then
    verdicts.finish(s, number(s.attempts) > 0 and 'exhausted' or 'expired', 'deadline')
  end
end

local function begin_stop(id, reason)
  call('HSET', key.batch .. id, 'state', 'stopping', 'reason', reason, 'sealed', 1)
  call('HDEL', key.batch .. id, 'message', 'deadline', 'admits', 'on_hold')
  -- A submit that is still reading its rows sees the new epoch and gives up.
  call('HSET', key.batch .. id, 'epoch', unsaved.next_revision())
  unsaved.mark(key.batch .. id)
  due_by('b:' .. id, NOW)
end

local function open_rows(b)
  return number(b.queued) + number(b.running) + number(b.waiting) + number(b.paused)
end

local OF_A_TARGET = { 'target', 'passed', 'paused', 'begun', 'items', 'admits', 'sample' }

-- How many more rows may begin, so that the target is met even if all that may yet pass do.
local function room_in(id)
  local b = hashes.read(key.batch .. id, OF_A_TARGET)
  if not b.target or (b.admits == 'sample' and b.sample) then return math.huge end
  return b.target - number(b.passed) - number(b.paused) - number(b.begun) - number(b.items)
end

-- Keeps an estimate of a pipeline's whole row that follows a dear one at once, and a cheap one slowly.
local function note_whole_row(s)
  local batch, used = key.batch .. s.batch, read_hash(key.session .. s.id)
  local measures = {
    row_tokens = number(used.input_tokens) + number(used.output_tokens),
    row_cost = number(used.cost),
    row_lines = 1 + number((sessions.batch_counters(s).lines or {}).other_lines),
  }
  for field, measure in pairs(measures) do
    local known = number(hashes.read(batch, { field })[field])
    hashes.set(batch, field, math.max(1, measure, math.floor(0.8 * known + 0.2 * measure)))
  end
end

-- Gives true if a worker has something to do for the batch now. batches/feeding.py does it.
local function on_due(id)
  local b = read_hash(key.batch .. id)
  if b.pending then
    local is_left = NOW >= number(b.applying_until)
    due_by('b:' .. id, is_left and NOW + SWEEP_PACE or b.applying_until)
    if b.state == 'running' and b.admits ~= 'none' then due_by('b:' .. id, NOW + FEED_PACE) end
    return true
  end
  if b.state == 'stopping' then
    due_by('b:' .. id, NOW + SWEEP_PACE)
    return true
  end
  if past_deadline(b) then
    call('HDEL', key.batch .. id, 'deadline')
    if open_rows(b) > 0 then begin_stop(id, 'deadline') end
    return nil
  end
  if b.deadline then due_by('b:' .. id, b.deadline) end
  if number(b.woken) > 0 then
    due_by('b:' .. id, NOW + SWEEP_PACE)
    return true
  end
  if b.admits == 'sample' and number(b.sampling) == 0 and open_rows(b) > number(b.paused) then
    verdicts.pause_batch(id, 'caller', not b.sample and 'Only the rows that were picked have run.' or nil)
    return nil
  end
  if b.state ~= 'running' or b.admits == 'none' then return nil end
  if number(b.begun) == 0 and room_in(id) <= 0 then return nil end
  if number(b.spilled) > 0 or call('EXISTS', key.backlog .. id) == 1 then due_by('b:' .. id, NOW + FEED_PACE) end
  return true
end

-- Lets the batch run, with any new caps, deadline or queue among the arguments.
local function start(id)
  local batch = key.batch .. id
  for _, field in ipairs({ 'max_tokens', 'max_cost', 'queue' }) do
    if args[field] then call('HSET', batch, field, args[field]) end
  end
  if args.deadline_at or args.deadline_in then
    local span = args.deadline_at and args.deadline_at - NOW or tonumber(args.deadline_in)
    -- From `live_at` on, calls no longer go into a provider's batch.
    local margin = math.ceil(math.min(span / 2, math.max(span / 4, HALF_AN_HOUR)))
    call('HSET', batch, 'deadline', NOW + span, 'live_at', NOW + span - margin)
  end
  if args.renew_budget then call('HDEL', batch, 'spent_tokens', 'spent_cost') end
  call('HSET', batch, 'state', 'running', 'started', NOW)
  call('HINCRBY', batch, 'starts', 1)
  call('HDEL', batch, 'reason', 'message', 'good', 'retried', 'bad', 'spent', 'last_error', 'on_hold')
  if call('HEXISTS', batch, 'pending') == 0 then call('HDEL', batch, 'admits') end
  if call('HGET', batch, 'deferred') == '0' then call('HDEL', batch, 'deferred') end
  if call('HEXISTS', batch, 'in_waves') == 1 and (args.max_tokens or args.max_cost or args.renew_budget) then
    call('HDEL', batch, 'in_waves')
    call('HSET', batch, 'freed', 1)
  end
  unsaved.mark(batch)
  outboxes.nudge(id, 'resumed')
  due_by('b:' .. id, NOW)
end

return {
  past_deadline = past_deadline,
  close_row = close_row,
  begin_stop = begin_stop,
  open_rows = open_rows,
  room_in = room_in,
  note_whole_row = note_whole_row,
  on_due = on_due,
  start = start,
}
