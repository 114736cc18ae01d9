-- Does what has come due. Every worker calls it a few times a second; there is no leader.
-- Arguments: worker, lease
-- Replies: { time until the next due entry, tokens taken from this worker, due schedules,
--   errors (entry, message, entry, message, ...), now, batches to feed ({ id, fields } for each),
--   whether the database has yet to get anything }
local batches = require 'lib/batches'
local due_errors = require 'lib/due_errors'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local turns = require 'lib/turns'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local MOST_ENTRIES, RETRY = 500, 5000
local SHORTEST_SILENCE, SILENCE, RENEWAL_GRACE = 700, 2000, 1500
local schedules, errors, due_batches = {}, {}, {}

-- A message that has left its lane must be claimed soon, or it was lost on the way.
local function watch_lanes()
  for lane, given in pairs(read_hash(key.lanes)) do
    local tickets, length = key.tickets .. lane, call('LLEN', key.broker .. lane)
    local gone = call('ZRANGEBYSCORE', tickets, '-inf', given - length, 'LIMIT', 0, 4 * MOST_ENTRIES)
    for _, id in ipairs(gone) do
      call('ZREM', tickets, id)
      call('ZADD', key.due, NOW + math.floor(args.lease / 2), id)
    end
    if length == 0 then turns.keep_fed(lane) end
    if length == 0 and call('EXISTS', tickets) == 0 then call('HDEL', key.lanes, lane) end
  end
end

-- If no worker has run this for a while, Redis was down and no worker could renew. Give them a moment.
local function leases_count_from()
  local v = call('HMGET', key.stats, 'pumped_at', 'leases_from')
  local silence = NOW - number(v[1])
  local too_long = math.min(SILENCE, math.max(SHORTEST_SILENCE, args.lease / 3))
  if silence > too_long / 4 then call('HSET', key.stats, 'pumped_at', NOW) end
  if silence <= too_long then return number(v[2]) end
  call('HSET', key.stats, 'leases_from', NOW + RENEWAL_GRACE)
  return NOW + RENEWAL_GRACE
end

local function on_session_due(id, leases_from)
  local s = sessions.load(id)
  if not s then return end
  if s.damaged and not FINAL[s.status] then
    verdicts.fail_as_corrupt(s)
  elseif s.place == 'lease' then
    if NOW < leases_from then return due_by(id, leases_from) end
    sessions.count('recovered_leases')
    sessions.set(s, 'crashes', number(s.crashes) + 1)
    if s.alone then sessions.set(s, 'guilty', s.alone) end
    sessions.set(s, 'token', false)
    places.enqueue(s, true)
  elseif s.place == 'queue' then
    sessions.count('recovered_messages')
    places.enqueue(s, true)
  elseif s.expires and not FINAL[s.status] then
    verdicts.finish(s, 'expired', s.expires)
  elseif s.place == 'timer' and s.stumbles and s.batch then
    places.enqueue(s) -- it is within its batch's window already, and must not wait behind first attempts
  elseif s.place then
    -- Waking closes a question, so an answer that was checked before now must be checked again.
    if s.place == 'parked' then sessions.set(s, 'version', 'woke' .. NOW) end
    places.make_ready(s)
  end
  sessions.save(s)
end

watch_lanes()
local leases_from, some_failed = leases_count_from(), call('EXISTS', key.failing) == 1
for _, entry in ipairs(call('ZRANGEBYSCORE', key.due, '-inf', NOW, 'LIMIT', 0, MOST_ENTRIES)) do
  call('ZREM', key.due, entry)
  local kind, name = string.match(entry, '^(%a):(.*)$')
  local to_feed
  local worked, problem = pcall(function()
    if kind == 'b' then
      to_feed = batches.on_due(name)
      if to_feed then due_batches[#due_batches + 1] = { name, call('HGETALL', key.batch .. name) } end
    elseif kind == 'l' then
      waiting_lines.on_due(name)
    elseif kind == 't' then
      -- The worker moves the entry on once the tick is submitted. If it dies first, another tries.
      schedules[#schedules + 1] = name
      due_by(entry, NOW + RETRY)
    else
      on_session_due(entry, leases_from)
    end
  end)
  if not worked then
    local message = type(problem) == 'table' and problem.err or tostring(problem)
    if due_errors.note(entry, message) then
      errors[#errors + 1] = entry
      errors[#errors + 1] = message
    end
  elseif some_failed and not to_feed then
    due_errors.forget(entry)
  end
end

local notices = key.fenced .. args.worker
local fenced = call('LRANGE', notices, 0, -1)
if #fenced > 0 then call('DEL', notices) end
local soonest = call('ZRANGE', key.due, 0, 0, 'WITHSCORES')
local has_unsaved = call('EXISTS', key.unsaved) + call('XLEN', key.history)
local next_due = soonest[2] and math.max(0, soonest[2] - NOW) or -1
return { next_due, fenced, schedules, errors, NOW, due_batches, has_unsaved }
