-- Pauses a batch. Calls in flight finish, and no other starts.
-- Arguments: id, and unless an operator asks for it: reason, why
local unsaved = require 'lib/unsaved'
local verdicts = require 'lib/verdicts'

if args.reason then return verdicts.pause_batch(args.id, args.reason, args.why) end
verdicts.pause_batch(args.id, 'caller')
-- One that had paused itself keeps its reason, so a schedule needs another way to tell.
if call('HGET', key.batch .. args.id, 'state') == 'paused' then call('HSET', key.batch .. args.id, 'on_hold', 1) end
unsaved.mark(key.batch .. args.id)
