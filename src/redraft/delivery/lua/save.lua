-- Writes an owner's state, as `Dispatch` in delivery/rules.py. With `name` and #calls, it moves
-- those calls from the outbox into that provider batch, so the intent is stored before the upload.
-- Arguments: owner, token, state, has_sent (it has provider batches), name, #calls (outbox entries),
--   #ended (the names of those to forget), pause (a reason) and why
-- Replies: ok, fenced
local outboxes = require 'lib/outboxes'
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'

if not outboxes.is_ours() then return 'fenced' end
local name = key.dispatch .. args.owner
call('HSET', name, 'state', args.state, 'has_sent', args.has_sent or 0)
unsaved.mark(name)
for _, entry in ipairs(args.calls or {}) do
  if call('ZREM', key.outbox .. args.owner, entry) == 1 then
    local id = string.match(entry, '^%S+')
    call('RPUSH', key.sent .. args.name, id)
    call('HSET', key.call .. id, 'sent_in', args.name)
    unsaved.mark(key.sent .. args.name)
    unsaved.mark(key.call .. id)
  end
end
for _, ended in ipairs(args.ended or {}) do
  call('DEL', key.sent .. ended)
  unsaved.mark(key.sent .. ended)
end
if args.pause then verdicts.pause_batch(args.owner, args.pause, args.why) end
return 'ok'
