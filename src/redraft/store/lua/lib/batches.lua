-- A batch's rows wait in its backlog, and the feeder lets a few at a time into the queue. That is
-- what makes pausing instant, puts first attempts first, and keeps an outage from touching all rows.
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local MOST_SENT, MOST_BLOCKED, FIRST_WAVE, FEED_PACE, SWEEP_ROWS = 500, 200, 50, 50, 500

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
  call('HSET', key.batch .. id, 'state', 'stopping', 'reason', reason, 'swept', -1, 'sealed', 1)
  call('HDEL', key.batch .. id, 'message', 'deadline', 'admits')
  -- A submit that is still adding rows sees the new epoch and gives up.
  call('HINCRBY', key.batch .. id, 'epoch', 1)
  due_by('b:' .. id, NOW)
end

local function sweep(id, b)
  local rows = call('ZRANGEBYSCORE', key.rows .. id, '(' .. b.swept, '+inf', 'WITHSCORES', 'LIMIT', 0, SWEEP_ROWS)
  for i = 1, #rows, 2 do
    local s = sessions.load(rows[i])
    if s and not FINAL[s.status] then
      close_row(s, b.reason)
      sessions.save(s)
    end
  end
  if #rows == 0 then return call('HSET', key.batch .. id, 'state', 'running') end
  call('HSET', key.batch .. id, 'swept', rows[#rows])
  due_by('b:' .. id, NOW)
end

local function feed(id, b)
  local room = number(b.blocked) < MOST_BLOCKED and MOST_SENT - number(b.sent) or 0
  if b.breaker then
    -- Start small and widen with each success, so that the breaker has something left to save.
    local out = number(b.sent) + number(b.running) + number(b.blocked)
    room = math.min(room, FIRST_WAVE + 2 * number(b.good) - out)
  end
  local first_attempts_only = (b.max_tokens or b.max_cost) and (number(b.fresh) > 0 or not b.sealed)
  local highest = first_attempts_only and WORD - 1 or '+inf'
  if b.admits == 'sample' then highest = (places.SAMPLE_RANK + 1) * WORD - 1 end
  if room > 0 then
    for _, row in ipairs(call('ZRANGEBYSCORE', key.backlog .. id, '-inf', highest, 'LIMIT', 0, room)) do
      local s = sessions.load(row)
      if s then places.enqueue(s); sessions.save(s) end
      call('ZREM', key.backlog .. id, row)
    end
  end
  if call('EXISTS', key.backlog .. id) == 1 then due_by('b:' .. id, NOW + FEED_PACE) end
end

local function open_rows(b)
  return number(b.queued) + number(b.running) + number(b.waiting) + number(b.paused)
end

local function tend(id)
  local b = read_hash(key.batch .. id)
  if b.state == 'stopping' then return sweep(id, b) end
  if past_deadline(b) then
    if open_rows(b) > 0 or not b.sealed then return begin_stop(id, 'deadline') end
    return call('HDEL', key.batch .. id, 'deadline')
  end
  if b.deadline then due_by('b:' .. id, b.deadline) end
  if b.admits == 'sample' and number(b.sampling) == 0 and open_rows(b) > number(b.paused) then
    return verdicts.pause_batch(id, 'caller')
  end
  if b.state == 'running' and b.admits ~= 'none' then feed(id, b) end
end

-- Lets the batch run, with any new caps, deadline or queue among the arguments.
local function start(id)
  local batch = key.batch .. id
  for _, field in ipairs({ 'max_tokens', 'max_cost', 'queue' }) do
    if args[field] then call('HSET', batch, field, args[field]) end
  end
  if args.deadline_at or args.deadline_in then
    call('HSET', batch, 'deadline', args.deadline_at or NOW + args.deadline_in)
  end
  sessions.raise_batch_format(id, args.format)
  if args.renew_budget then call('HDEL', batch, 'spent_tokens', 'spent_cost') end
  call('HSET', batch, 'state', 'running')
  call('HDEL', batch, 'reason', 'message', 'good', 'bad', 'admits')
  due_by('b:' .. id, NOW)
end

return {
  past_deadline = past_deadline,
  close_row = close_row,
  begin_stop = begin_stop,
  open_rows = open_rows,
  tend = tend,
  start = start,
  SWEEP_ROWS = SWEEP_ROWS,
}
