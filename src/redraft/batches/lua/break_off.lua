-- Pauses a batch whose rows could not be read to their end, unless it has been submitted again since.
-- Arguments: id, epoch, why
local verdicts = require 'lib/verdicts'

if call('HGET', key.batch .. args.id, 'epoch') == args.epoch then
  verdicts.pause_batch(args.id, 'invalid_input', args.why)
end
