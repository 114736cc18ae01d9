-- Carries out a Change (core/change.py), for a run or for a person.
-- Arguments: status, reason, delay, expires, line, score, posts, attempt, draft, event,
-- ends_attempt, as_before, is_undo, #forget, and an Update
local deliveries = require 'lib/deliveries'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local function record_attempt(s)
  call('RPUSH', key.attempts .. s.id, args.attempt)
  call('RPUSH', key.drafts .. s.id, args.draft)
  sessions.set(s, 'attempts', number(s.attempts) + 1)
  sessions.set(s, 'tries', number(s.tries) + 1)
  sessions.count('attempts:' .. s.job .. ':' .. args.bucket)
  sessions.count('score_millionths:' .. s.job, args.millionths)
  unsaved.log(s, 'draft', { 'text', args.draft, 'detail', args.attempt })
  s.must_copy = true
  sessions.emit(s, args.event)
end

local function drop_checkpoints(s)
  local checkpoints = key.checkpoints .. s.id
  if args.ends_attempt and FINAL[args.status] and args.posts == '0' and not s.overtaken then
    return call('DEL', checkpoints) -- as the wipe is about to
  elseif args.ends_attempt then
    for _, name in ipairs(call('HKEYS', checkpoints)) do
      if string.sub(name, 1, 2) == 'a/' then call('HDEL', checkpoints, name) end
    end
  end
  for _, name in ipairs(args.forget or {}) do call('HDEL', checkpoints, name) end
end

-- A rerun changed the row during this run. What the run made is kept, but its decision is void.
local function save_and_run_again(s)
  local fields = { 'policy', 'keep_drafts', 'stamp', 'rescore' }
  local wanted = call('HMGET', key.session .. s.id, unpack(fields))
  drop_checkpoints(s)
  sessions.update(s)
  if args.attempt then record_attempt(s) end
  sessions.forget_scores(s)
  for i, field in ipairs(fields) do sessions.set(s, field, wanted[i]) end
  places.make_ready(s)
end

local function apply(s)
  local status, delay = args.status, tonumber(args.delay or '')
  local verdict_error = s.wrapping and call('HGET', key.session .. s.id, 'error')
  drop_checkpoints(s)
  sessions.update(s)
  if s.wrapping then sessions.set(s, 'error', verdict_error) end
  if args.attempt then record_attempt(s) end
  if s.wrapping and (FINAL[status] or status == 'paused') then
    if deliveries.is_owed(s) then sessions.set(s, 'delivery', 'undelivered') end
    return verdicts.end_post_steps(s)
  end
  if FINAL[status] then
    if args.as_before then return verdicts.finish_as_before(s, status, args.reason) end
    return verdicts.finish(s, status, args.reason, args.posts)
  end
  if status == 'paused' then
    places.park(s, args.reason, args.score)
    if delay then places.set_timer(s, delay, args.expires) end
  elseif args.reason == 'at_provider' then
    places.wait_for_provider(s)
  elseif args.reason == 'stages' then
    return places.wait_for_stages(s)
  elseif args.line then
    waiting_lines.wait_in_line(s, args.line, args.reason)
    if delay and s.place == 'line' then places.set_timer(s, delay, args.expires) end
    return
  elseif delay and (delay > 0 or args.expires) then
    places.sleep(s, delay, args.reason, args.expires)
  elseif args.unfinished then
    places.enqueue(s, true)
  else
    places.make_ready(s)
  end
  if s.wrapping then
    if s.delivery == 'behind' then s.news = 'settled' end
    return
  end
  verdicts.log_decision(s, delay)
  if status == 'paused' then deliveries.tell_of_pause(s) end
end

return { apply = apply, save_and_run_again = save_and_run_again }
