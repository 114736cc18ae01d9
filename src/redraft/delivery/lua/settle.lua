-- Ends one deferred call: its bill, its result and its session's wake-up are one step, which
-- happens once. With `again` it goes back to the outbox, and with `detach` only its session goes on.
-- Arguments: owner, id, sent_in (the provider batch, if it is in one), result, again, failed (count
--   that against it), detach, and a bill: calls, input_tokens, output_tokens, cost, overruns, unpriced_calls, unknown
local budgets = require 'lib/budgets'
local deferred = require 'lib/deferred'
local holds = require 'lib/holds'
local outboxes = require 'lib/outboxes'
local packing = require 'lib/packing'
local sessions = require 'lib/sessions'

local c = deferred.load(args.id)
if not c or c.sent_in ~= (args.sent_in or false) then return end
if args.detach then return deferred.detach(c, 'null') end
if args.again and deferred.is_wanted(c) then
  call('HDEL', key.call .. c.id, 'sent_in')
  if args.failed then call('HINCRBY', key.call .. c.id, 'failures', 1) end
  return outboxes.add(args.owner, call('HGET', key.dispatch .. args.owner, 'queue'), c.entry)
end

-- Its row may have gone on without it, and been packed since.
local row = c.session and call('HEXISTS', key.session .. c.session, 'packed') == 1 and sessions.load(c.session)
if row then packing.spread(row) end
local s = { id = c.session, batch = c.batch, tenant = c.tenant, job = c.job }
holds.spend(s, tonumber(c.tokens), tonumber(c.cost), holds.billed())
if not args.unknown then holds.count_bill(s) end
if row then sessions.save(row, false) end
if c.tenant then hashes.add(key.tenant .. c.tenant, 'deferred', -1) end
if c.batch then
  local batch, model = key.batch .. c.batch, string.match(c.entry, '^%S+ %S+ (.*)$')
  hashes.add(batch, 'deferred', -1)
  hashes.set(batch, 'freed', 1)
  if number(args.output_tokens) > 0 then budgets.note_reply(batch, c.kind, model, 1) end
  if args.overruns then budgets.pause_if_passed(c.batch) end
end

deferred.detach(c, args.result or 'null')
call('DEL', key.call .. c.id)
if not c.sent_in then call('ZREM', key.outbox .. args.owner, c.entry) end
