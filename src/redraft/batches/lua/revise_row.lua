-- Writes what a rerun makes of one row (reruns/rules.py), unless the row has moved on since it was read.
-- Arguments: those of lib/rows.lua, id, version and was (its status, both as read), request,
--   updated_at, audit (as in session/apply_change.lua), and a Change or, to leave the row where it is, an Update.
--   To start from another snapshot: replace, #snapshot (fields), #attempts, #drafts.
--   To take over another row's work: the same, with copy_of (that one's id) and, for a new row, #row (a NewRow)
-- Replies: ok, changed, over, or as from resting.find
local changes = require 'lib/changes'
local deferred = require 'lib/deferred'
local lifecycle = require 'lib/lifecycle'
local places = require 'lib/places'
local resting = require 'lib/resting'
local rows = require 'lib/rows'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'

local function replaced(old)
  local own = {
    'batch', 'row', 'key', 'origin', 'created', 'sampled', 'has_previous', 'rechecked', 'decided', 'delivery',
    'stage',
  }
  local values = call('HMGET', key.session .. old.id, unpack(own))
  local spares = deferred.spares_of(old.id)
  local s = lifecycle.create(old.id, old)
  for name, value in pairs(spares) do call('HSET', key.checkpoints .. s.id, name, value) end
  for i, field in ipairs(own) do sessions.set(s, field, values[i]) end
  sessions.set_all(s, args.snapshot)
  sessions.set_all(s, { 'status', 'queued', 'unscored', '' }) -- such a draft comes as a checkpoint
  for _, attempt in ipairs(args.attempts or {}) do call('RPUSH', key.attempts .. s.id, attempt) end
  for _, draft in ipairs(args.drafts or {}) do call('RPUSH', key.drafts .. s.id, draft) end
  sessions.set(s, 'attempts', args.attempts and #args.attempts)
  sessions.set(s, 'tries', s.attempts)
  sessions.save(s) -- the wipe reads the stored record
  return s
end

if not rows.is_pending() then return 'over' end
local s, look_up = resting.find(args.id)
if look_up then return look_up end
if s and s.request == args.request then return 'ok' end -- a replay after a lost reply
if args.row and not s then
  s = rows.start(args.row, 1)
elseif not s or s.version ~= args.version or s.status ~= args.was then
  return 'changed'
end
if args.copy_of then unsaved.log(s, 'copied', { 'detail', '{"copy_of":"' .. args.copy_of .. '"}' }) end

if args.status then
  verdicts.end_post_steps(s)
  if args.replace then s = replaced(s) elseif FINAL[s.status] then lifecycle.reopen(s) end
  changes.apply(s)
  if args.audit then places.list_in_inbox(s, args.audit) end
else
  sessions.update(s)
  if s.place == 'lease' and not s.wrapping and s.changed.rescore then sessions.set(s, 'overtaken', 1) end
end
sessions.set(s, 'version', args.request)
sessions.set(s, 'request', args.request)
if args.status then sessions.save(s, args.updated_at) else sessions.save(s, false) end
return 'ok'
