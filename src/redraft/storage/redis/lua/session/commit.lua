-- Ends a run: records what it did, gives up the lease, and schedules whatever comes next.
-- Arguments: id, token, unfinished (the run gave way, so it clears no suspicion), updated_at,
--   short_of_funds (it gave up for its batch's budget), lingers (a function of its job still runs),
--   a Change, those of outcomes.add, and any of lib/charges.lua
-- Replies: ok, fenced
local batches = require 'lib/batches'
local changes = require 'lib/changes'
local charges = require 'lib/charges'
local outcomes = require 'lib/outcomes'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'
local waiting_lines = require 'lib/waiting_lines'

local s = sessions.load(args.id)
if s and s.version == args.token then return 'ok' end -- a replay after a lost reply
if not sessions.owns_lease(s) then
  local posting = key.posting .. args.id
  if not args.lingers and call('GET', posting) == args.token then call('DEL', posting) end
  return 'fenced'
end

if args.reservation then charges.settle(s) end
local was_alone, has_stages = s.alone, s.job == PIPELINE
if not args.unfinished then verdicts.clear_suspicion(s) end
if s.batch and not (s.wrapping or has_stages) and (args.as_before or args.attempt or args.status == 'paused') then
  local is_first = args.as_before or number(s.tries) == 0
  hashes.add(key.batch .. s.batch, is_first and 'good' or 'retried', 1)
end
if s.batch and args.short_of_funds then hashes.set(key.batch .. s.batch, 'short_of_funds', 1) end
if args.situation and not s.overtaken then outcomes.add(s) end
if args.reason == 'corrupt' and not s.wrapping then
  verdicts.fail_as_corrupt(s)
elseif s.overtaken and has_stages then
  local news = s.awake
  sessions.update(s)
  sessions.set(s, 'awake', news)
  places.enqueue(s, true)
elseif s.overtaken then
  changes.save_and_run_again(s)
else
  changes.apply(s)
end
if s.batch and s.status == 'waiting' and sessions.BLOCKING[s.reason] and s.error then
  -- To wait for a call in flight is the usual way under a budget, and shows that nothing else is amiss.
  if s.reason == 'budget' and not string.find(s.line or '', '^spent:') then
    call('HDEL', key.batch .. s.batch, 'holdup')
  else
    call('HSET', key.batch .. s.batch, 'holdup', s.error)
  end
end
sessions.set(s, 'version', args.token)
sessions.save(s, args.updated_at)
if has_stages and FINAL[s.status] then batches.note_whole_row(s) end
if was_alone then waiting_lines.wake('suspects', 2) end
return 'ok'
