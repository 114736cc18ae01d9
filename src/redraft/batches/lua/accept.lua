-- Accepts a submit whose rows are all in the database. From here on it takes effect, whoever applies it.
-- Arguments: id, epoch (its number), follows (the epoch that it was compared with), pending (a Submit of
--   batches/store.py), listing, lease, holds_rows (none may start until all are applied), name, source, job,
--   job_file, queue, columns, breaker, first_wave, examples, key, tenant, target, those of batches.start, and for a
--   pipeline: pipeline, comparison, stages, row_tokens, row_cost, row_lines,
--   #faded (a stage and the share of its outcomes to keep)
-- Replies: ok, superseded
local batches = require 'lib/batches'
local outcomes = require 'lib/outcomes'

local batch = key.batch .. args.id
local epoch = call('HGET', batch, 'epoch')
if epoch == args.epoch then return 'ok' end -- a replay after a lost reply
if epoch ~= (args.follows or false) or call('HEXISTS', batch, 'pending') == 1 then return 'superseded' end

call('HDEL', batch,
  'sealed', 'deadline', 'breaker', 'first_wave', 'examples', 'sample', 'admits', 'target', 'pipeline', 'stages')
for _, field in ipairs({
  'name', 'source', 'job', 'job_file', 'epoch', 'pending', 'listing', 'columns', 'key', 'breaker', 'first_wave',
  'examples', 'tenant', 'target', 'pipeline', 'comparison', 'stages', 'row_tokens', 'row_cost', 'row_lines',
}) do
  if args[field] then call('HSET', batch, field, args[field]) end
end
for i = 1, #(args.faded or {}), 2 do outcomes.fade(args.id .. '/' .. args.faded[i], tonumber(args.faded[i + 1])) end
call('HSET', batch, 'applied', -1, 'applying_until', whole(NOW + args.lease))
call('HSETNX', batch, 'created', NOW)
if args.holds_rows then call('HSET', batch, 'admits', 'none') end
call('ZADD', key.batches, NOW, args.id)
batches.start(args.id)
return 'ok'
