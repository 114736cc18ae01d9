-- Starts a session or a new generation of one, and opens a finished one again.
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local tenants = require 'lib/tenants'
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'

local function remove(s)
  places.leave(s)
  s.status = false
  sessions.update_counters(s)
  sessions.mark_unsaved(s)
  call('DEL', key.session .. s.id, key.attempts .. s.id, key.drafts .. s.id,
    key.checkpoints .. s.id, key.holds .. s.id, key.events .. s.id)
end

-- Deletes a session, and the text in its history.
local function purge(s)
  remove(s)
  unsaved.log({ id = s.id, job = s.job }, 'purge', {})
  hashes.set(key.database, 'unerased', 1)
  sessions.announce(s.id, 'settled')
end

local function create(id, old)
  local failed_before = old and verdicts.failed_by_itself(old)
  local has_waited = old and (old.waited or old.inbox)
  if old then remove(old) end
  local s = sessions.blank(id)
  s.is_new = true -- so it has no fields to delete
  sessions.mark_saved(s)
  sessions.set(s, 'job', args.job)
  sessions.set(s, 'queue', args.queue)
  sessions.set(s, 'created', NOW)
  sessions.set(s, 'order', hashes.count(key.stats, 'submitted', 1))
  sessions.set(s, 'version', s.order)
  -- Starting from the clock, no message for an earlier life of this id can match.
  sessions.set(s, 'seq', math.max(NOW, old and old.seq + 1 or 0))
  sessions.set(s, 'events', old and old.events)
  sessions.set(s, 'status', 'queued')
  sessions.set(s, 'trace', args.trace)
  sessions.set(s, 'failed_before', failed_before)
  sessions.set(s, 'waited', has_waited and 'replaced')
  sessions.set(s, 'tenant', args.tenant)
  if s.tenant then tenants.open(s.tenant) end
  return s
end

local function reopen(s)
  sessions.set(s, 'failed_before', verdicts.failed_by_itself(s))
  sessions.set(s, 'status', 'queued')
  sessions.set(s, 'unscored', false)
  sessions.set(s, 'resumed', 1)
  sessions.set(s, 'kept_until', false)
end

return { purge = purge, create = create, reopen = reopen }
