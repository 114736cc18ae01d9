-- Starts a session or a new generation of one, and opens a finished one again.
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local tenants = require 'lib/tenants'
local verdicts = require 'lib/verdicts'

local function remove(s)
  places.leave(s)
  places.unlist(s)
  s.status = false
  sessions.update_counters(s)
  call('DEL', key.session .. s.id, key.attempts .. s.id, key.drafts .. s.id, key.packed .. s.id,
    key.journal .. s.id, key.holds .. s.id, key.events .. s.id)
  call('ZREM', key.expiry, s.id)
  if s.tenant then tenants.unlist({ s.id }) end
end

-- Takes results that have expired out of every list.
local function unlist_expired(ids)
  for _, id in ipairs(ids) do
    call('ZREM', key.expiry, id)
    for status in pairs(FINAL) do call('ZREM', key.index .. status, id) end
  end
  tenants.unlist(ids)
end

local function create(id, old)
  local failed_before = old and verdicts.failed_by_itself(old)
  local has_waited = old and (old.waited or old.inbox)
  if old then remove(old) end
  -- The previous result under this id may have expired before the due index unlisted it.
  if not old and call('ZREM', key.expiry, id) == 1 then unlist_expired({ id }) end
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
  if s.tenant then tenants.enlist(s) end
  return s
end

local function reopen(s)
  sessions.set(s, 'failed_before', verdicts.failed_by_itself(s))
  sessions.set(s, 'status', 'queued')
  sessions.set(s, 'unscored', false)
  sessions.set(s, 'wrapping', false)
  sessions.set(s, 'resumed', 1)
  for _, prefix in ipairs({ key.session, key.attempts, key.drafts, key.events }) do
    call('PERSIST', prefix .. s.id)
  end
  call('ZREM', key.expiry, s.id)
end

return { remove = remove, unlist_expired = unlist_expired, create = create, reopen = reopen }
