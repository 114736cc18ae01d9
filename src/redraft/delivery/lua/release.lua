-- Ends a turn. An owner with no call left is forgotten.
-- Arguments: owner, token, rest (the time until the next turn)
local outboxes = require 'lib/outboxes'
local unsaved = require 'lib/unsaved'

if not outboxes.is_ours() then return end
local name = key.dispatch .. args.owner
if call('HGET', name, 'has_sent') ~= '1' and call('EXISTS', key.outbox .. args.owner) == 0 then
  call('DEL', name)
  unsaved.mark(name)
  return call('ZREM', key.dispatches, args.owner)
end
local asked = tonumber(call('HGET', name, 'asked') or '')
call('HDEL', name, 'token', 'until')
if not asked then call('HDEL', name, 'left', 'resumed', 'cancelled') end -- else they may be news
call('ZADD', key.dispatches, math.min(asked or math.huge, NOW + args.rest), args.owner)
