-- Writes what a rerun makes of one row (reruns/rules.py), unless the row has moved on since it was read.
-- Arguments: id, batch, epoch, version and was (its status, both as read), request,
--   updated_at, audit (as in session/amend.lua), and a Change or, to leave the row where it is, an Update.
--   To start from another edition: replace, job, queue, trace, #edition (fields), #attempts, #drafts
-- Replies: ok, changed, superseded
local changes = require 'lib/changes'
local deferred = require 'lib/deferred'
local lifecycle = require 'lib/lifecycle'
local packing = require 'lib/packing'
local places = require 'lib/places'
local sessions = require 'lib/sessions'

local function replaced(old)
  local own = { 'batch', 'row', 'key', 'origin', 'created', 'sampled' }
  local values = call('HMGET', key.session .. old.id, unpack(own))
  local spares = deferred.spares_of(old.id)
  local s = lifecycle.create(old.id, old)
  for name, value in pairs(spares) do call('HSET', key.journal .. s.id, name, value) end
  for i, field in ipairs(own) do sessions.set(s, field, values[i]) end
  sessions.set_all(s, args.edition)
  sessions.set_all(s, { 'status', 'queued', 'unscored', '' }) -- such a draft comes as a checkpoint
  for _, attempt in ipairs(args.attempts or {}) do call('RPUSH', key.attempts .. s.id, attempt) end
  for _, draft in ipairs(args.drafts or {}) do call('RPUSH', key.drafts .. s.id, draft) end
  sessions.set(s, 'attempts', args.attempts and #args.attempts)
  sessions.set(s, 'tries', s.attempts)
  sessions.save(s) -- the wipe reads the stored record
  return s
end

if call('HGET', key.batch .. args.batch, 'epoch') ~= args.epoch then return 'superseded' end
local s = sessions.load(args.id)
if s and s.request == args.request then return 'ok' end -- a replay after a lost reply
if not s or s.version ~= args.version or s.status ~= args.was then return 'changed' end

packing.spread(s)
if args.status then
  if args.replace then s = replaced(s) elseif FINAL[s.status] then lifecycle.reopen(s) end
  changes.apply(s)
  if args.audit then places.list_in_inbox(s, args.audit) end
else
  sessions.update(s)
  if s.place == 'lease' and s.changed.rescore then sessions.set(s, 'overtaken', 1) end
end
sessions.set(s, 'version', args.request)
sessions.set(s, 'request', args.request)
if args.status then sessions.save(s, args.updated_at) else sessions.save(s, false) end
return 'ok'
