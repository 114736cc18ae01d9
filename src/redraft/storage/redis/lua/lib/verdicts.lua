-- The verdict, and the wipe that follows it.
local deliveries = require 'lib/deliveries'
local outboxes = require 'lib/outboxes'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local SPENT = { max_attempts = true, plateau = true, not_worth_it = true, rule = true }
-- These fail every row alike, so one is enough to pause a batch.
local FATAL = { bad_key = true, quota = true, bad_model = true, no_price = true, output_limit = true }

local function log_decision(s, delay)
  sessions.emit(s, '{"type":"decision","status":"' .. s.status .. '"'
    .. (s.reason and ',"reason":"' .. s.reason .. '"' or '')
    .. (delay and ',"delay":' .. delay / 1000 or '') .. '}')
end

-- `crashes` counts leases lost in a row. `guilty` says how isolated it was (worker/quarantine.py).
local function clear_suspicion(s)
  sessions.set(s, 'crashes', false)
  sessions.set(s, 'guilty', false)
end

local function pause_batch(batch, reason, why)
  if call('HGET', key.batch .. batch, 'state') ~= 'running' then return end
  call('HSET', key.batch .. batch, 'state', 'paused', 'reason', reason, 'message', why or '')
  unsaved.mark(key.batch .. batch)
end

-- Counts a row's end for the breaker, which batches/feeding.py decides on.
local function count_for_breaker(s)
  local batch = key.batch .. s.batch
  if s.status == 'failed' and FATAL[s.reason] then return pause_batch(s.batch, s.reason, s.error) end
  -- A row whose calls keep failing while others pass says nothing of the rest.
  local stumbled = s.saved_counters.stumbled
  local stands_out = s.failed_before or (stumbled and number(call('HGET', batch, 'passed')) > 0)
  if s.status == 'failed' and s.reason ~= 'invalid_input' and not stands_out then
    call('HINCRBY', batch, 'bad', 1)
    call('HSET', batch, 'last_error', s.error or s.reason)
  elseif s.status == 'exhausted' and SPENT[s.reason] then
    call('HINCRBY', batch, 'spent', 1)
  else
    return
  end
  due_by('b:' .. s.batch, NOW)
end

-- Whether a row that runs again had failed for a cause of its own.
local function failed_by_itself(s) return s.batch and s.status == 'failed' and not FATAL[s.reason] and 1 end

-- A row that was stopped keeps what a provider's batch has returned or may yet return, for a rerun.
local function keeps_checkpoints(s, names)
  if not (s.batch and (s.status == 'cancelled' or s.reason == 'deadline')) then return false end
  for _, name in ipairs(names) do
    if string.find(name, '@deferred$') and call('HGET', key.checkpoints .. s.id, name) ~= 'null' then return 1 end
  end
  return false
end

local function start_expiry(s)
  sessions.set(s, 'kept_until', RESULT_TTL > 0 and not deliveries.is_owed(s) and whole(NOW + RESULT_TTL))
end

local function wipe(s)
  places.leave(s)
  local session = key.session .. s.id
  local names = try('HKEYS', key.checkpoints .. s.id)
  for _, name in ipairs(names) do
    if string.find(name, '^a/%d+/@draft$') then
      sessions.set(s, 'unscored', call('HGET', key.checkpoints .. s.id, name))
      break
    end
  end
  if #names > 0 and call('HEXISTS', session, 'deferred') == 1 then
    outboxes.nudge(outboxes.owner_of(s), 'left')
  end
  sessions.set(s, 'unread', keeps_checkpoints(s, names))
  if not s.unread and (#names > 0 or names.err) then call('DEL', key.checkpoints .. s.id) end
  -- A session that ends in its first run gets its policy in this very script, so that is not saved yet.
  if not s.keep_drafts and call('HEXISTS', session, 'keep_drafts') == 0 then call('DEL', key.drafts .. s.id) end
  if s.retired or not s.batch then start_expiry(s) end
  for _, field in ipairs({ 'wrapping', 'sampled', 'resumed', 'stumbles', 'failed_before', 'turn', 'awake' }) do
    sessions.set(s, field, false)
  end
  clear_suspicion(s)
  s.news = 'settled'
end

-- Leaves its post steps, done or not. It is then wiped or, if it is paused, parked as it was.
local function end_post_steps(s)
  if not s.wrapping then return end
  if FINAL[s.status] then return wipe(s) end
  places.leave(s)
  sessions.set(s, 'wrapping', false)
  sessions.set(s, 'place', 'parked')
  s.news = 'settled'
end

-- `posts` is as in the key of that name, if the caller knows.
local function finish(s, status, reason, posts)
  end_post_steps(s)
  places.leave(s)
  sessions.set(s, 'status', status)
  sessions.set(s, 'reason', reason)
  sessions.set(s, 'version', status .. NOW)
  clear_suspicion(s)
  sessions.count('finished:' .. s.job .. ':' .. status)
  if s.batch and s.job ~= PIPELINE then count_for_breaker(s) end
  log_decision(s)
  unsaved.log(s, 'result', { 'status', status, 'reason', reason })
  posts = deliveries.posts_of(s, posts)
  if posts and posts ~= '0' then return deliveries.start(s, args.is_undo and 'undo result' or 'result') end
  sessions.set(s, 'delivery', false)
  wipe(s)
  -- No worker has described this job yet. Nobody waits for it, but the first worker may find
  -- post steps to run.
  if not posts and not s.batch then
    sessions.set(s, 'wrapping', 'maybe')
    places.make_ready(s)
  end
end

-- Puts back a verdict that it has had, so nothing is counted. It is delivered only if that is still owed.
local function finish_as_before(s, status, reason)
  places.leave(s)
  sessions.set(s, 'status', status)
  sessions.set(s, 'reason', reason)
  if args.is_undo and deliveries.posts_of(s) == '2' then
    deliveries.start(s, deliveries.is_owed(s) and 'undo result' or 'undo')
  elseif s.delivery == 'pending' or s.delivery == 'behind' then
    deliveries.resume(s)
  else
    wipe(s)
  end
end

local function fail_as_corrupt(s)
  for _, prefix in ipairs({ key.attempts, key.drafts, key.events }) do
    if type(try('LLEN', prefix .. s.id)) == 'table' then call('DEL', prefix .. s.id) end
  end
  sessions.set(s, 'error', 'The stored session is damaged. Submit it again with rerun=True, or purge it.')
  finish(s, 'failed', 'corrupt')
end

return {
  log_decision = log_decision,
  clear_suspicion = clear_suspicion,
  pause_batch = pause_batch,
  failed_by_itself = failed_by_itself,
  start_expiry = start_expiry,
  end_post_steps = end_post_steps,
  finish = finish,
  finish_as_before = finish_as_before,
  fail_as_corrupt = fail_as_corrupt,
}
