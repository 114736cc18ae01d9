-- Admits one model call under the budgets, and leaves it in an outbox for a provider's batch.
-- Its reservation is kept with the call, so it outlives the lease.
-- Arguments: id, token, reservation (the call's id), model, those of lib/budgets.lua, request, terms, prompt, about,
--   key (the checkpoint that its result fills), #checkpoints (what marks it as sent), spare (the
--   checkpoint for the same request from before a rerun)
-- Replies: { deferred }, { live } (the deadline is too near), or a refusal as from reserve.lua
local budgets = require 'lib/budgets'
local deferred = require 'lib/deferred'
local outboxes = require 'lib/outboxes'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local s = sessions.caller()
if not s then return { 'fenced' } end
local record, stored = key.session .. s.id, key.call .. args.reservation
if call('EXISTS', stored) == 1 then return { 'deferred' } end -- a replay after a lost reply
local own = call('HMGET', record, 'order', 'queue')
s.queue = own[2]
if args.spare and deferred.adopt(s, args.spare, args.key, own[1]) then return { 'deferred' } end

local output, created = tonumber(args.output), ''
if s.batch then
  local v = call('HMGET', key.batch .. s.batch, 'created', 'deadline', 'live_at', 'in_waves')
  if v[2] and v[3] and NOW >= tonumber(v[3]) then return { 'live' } end
  -- Reservations that are far above what replies cost would take hundreds of waves to use a budget.
  if v[4] then output = math.min(output, budgets.fitted(key.batch .. s.batch, 0)) end
  created = v[1] or ''
elseif s.tenant then
  created = hashes.read(key.tenant .. s.tenant, { 'created' }).created or ''
end
local refusal, granted = budgets.check(s, output)
if refusal then
  if s.batch and refusal[2] == 'budget:' .. s.batch then hashes.set(key.batch .. s.batch, 'in_waves', 1) end
  return refusal
end

local tokens, cost = budgets.hold(s, granted)
local entry = table.concat({ args.reservation, args.input, args.model }, ' ')
call('HSET', stored, 'session', s.id, 'order', own[1], 'job', s.job, 'key', args.key, 'entry', entry,
  'batch', s.batch or '', 'created', created, 'kind', args.kind, 'request', args.request,
  'terms', args.terms, 'output', granted, 'tokens', whole(tokens), 'cost', whole(cost))
call('HSET', stored, 'owner', outboxes.owner_of(s), 'prompt', args.prompt or '', 'about', args.about)
call('SADD', key.away .. s.id, args.reservation)
unsaved.mark(stored)
if s.tenant then call('HSET', stored, 'tenant', s.tenant) end
sessions.write_checkpoints()
hashes.add(record, 'deferred', 1)
if s.batch then hashes.add(key.batch .. s.batch, 'deferred', 1) end
if s.tenant then hashes.add(key.tenant .. s.tenant, 'deferred', 1) end
outboxes.add(outboxes.owner_of(s), s.queue, entry)
return { 'deferred' }
