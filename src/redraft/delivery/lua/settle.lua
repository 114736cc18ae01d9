-- Ends one deferred call: its charge, its result and its session's wake-up are one step, which
-- happens once. With `again` it goes back to the outbox, and with `detach` only its session goes on.
-- Arguments: owner, id, sent_in (the provider batch, if it is in one), result, again, failed (count
--   that against it), detach, and a charge: calls, input_tokens, output_tokens, cost, overruns, unpriced_calls, unknown
local budgets = require 'lib/budgets'
local deferred = require 'lib/deferred'
local holds = require 'lib/holds'
local outboxes = require 'lib/outboxes'
local unsaved = require 'lib/unsaved'

local c = deferred.load(args.id)
if not c or c.sent_in ~= (args.sent_in or false) then return end
if args.detach then return deferred.detach(c, 'null') end
if args.again and deferred.is_wanted(c) then
  call('HDEL', key.call .. c.id, 'sent_in')
  if args.failed then call('HINCRBY', key.call .. c.id, 'failures', 1) end
  unsaved.mark(key.call .. c.id)
  return outboxes.add(args.owner, call('HGET', key.dispatch .. args.owner, 'queue'), c.entry)
end

local model, charge = string.match(c.entry, '^%S+ %S+ (.*)$'), args.unknown and { unknown = true } or args
if c.session then -- else it may have been purged, and its text must not come back
  local traced = call('HMGET', key.call .. c.id, 'prompt', 'about')
  charge.prompt, charge.about = traced[1] ~= '' and traced[1], traced[2]
  c.was.key = call('HGET', key.session .. c.session, 'key')
end
local s = { id = c.session, batch = c.batch, tenant = c.tenant, job = c.job, was = c.was }
holds.settle(s, tonumber(c.tokens), tonumber(c.cost), model, charge)
if c.tenant then hashes.add(key.tenant .. c.tenant, 'deferred', -1) end
if c.batch then
  local batch = key.batch .. c.batch
  hashes.add(batch, 'deferred', -1)
  hashes.set(batch, 'freed', 1)
  if number(args.output_tokens) > 0 then budgets.note_reply(batch, c.kind, model, 1) end
  if args.overruns then budgets.pause_if_passed(c.batch) end
end

deferred.detach(c, args.result or 'null')
call('DEL', key.call .. c.id)
call('SREM', key.away .. c.row, c.id)
if not c.sent_in then call('ZREM', key.outbox .. args.owner, c.entry) end
