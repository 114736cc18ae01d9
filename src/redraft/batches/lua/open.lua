-- Starts loading a batch's rows, for the first time or again.
-- Arguments: id, name, source, job, queue, request, columns, breaker, first_wave, packs, key,
--   and those of batches.start
-- Replies: the epoch under which to add the rows
local batches = require 'lib/batches'

local batch = key.batch .. args.id
local v = call('HMGET', batch, 'request', 'epoch')
if v[1] == args.request then return tonumber(v[2]) end -- a replay after a lost reply

local packs = args.packs and 'yes' or 'no'
call('HSET', batch, 'name', args.name, 'source', args.source, 'job', args.job)
call('HSET', batch, 'request', args.request, 'loaded', 0, 'columns', args.columns, 'packs', packs)
call('HSETNX', batch, 'created', NOW)
call('HDEL', batch, 'sealed', 'deadline', 'breaker', 'first_wave', 'sample')
if args.key then call('HSET', batch, 'key', args.key) end
if args.breaker then call('HSET', batch, 'breaker', 1) end
if args.first_wave then call('HSET', batch, 'first_wave', args.first_wave) end
call('ZADD', key.batches, NOW, args.id)
batches.start(args.id)
-- Open rows must not run on an input or a policy that this submit is about to replace.
if v[2] then call('HSET', batch, 'admits', 'none') end
-- No reader is more than a few submits behind, and a busy schedule must not grow this for ever.
call('ZREMRANGEBYSCORE', key.former .. args.id, '-inf', (number(v[2]) - 3) * WORD)
return call('HINCRBY', batch, 'epoch', 1)
