-- A worker's heartbeat. Without `info`, its farewell.
-- Arguments: worker, info, lease, #jobs (name, job spec, has post steps, shape, ...), described
--   (the job specs by name, as JSON), guest
-- A guest serves one `redraft run`, so its job specs say nothing about the fleet's.

for _, gone in ipairs(call('ZRANGEBYSCORE', key.alive, '-inf', NOW)) do
  call('ZREM', key.alive, gone)
  call('HDEL', key.workers, gone)
  call('HDEL', key.described, gone)
end
if args.info then
  call('HSET', key.workers, args.worker, args.info)
  call('ZADD', key.alive, NOW + args.lease, args.worker)
  if args.described then call('HSET', key.described, args.worker, args.described) end
else
  call('HDEL', key.workers, args.worker)
  call('HDEL', key.described, args.worker)
  call('ZREM', key.alive, args.worker)
  call('DEL', key.fenced .. args.worker)
end
for i = 1, #(args.jobs or {}), 4 do
  if not args.guest then call('HSET', key.recipes, args.jobs[i], args.jobs[i + 1]) end
  call(args.guest and 'HSETNX' or 'HSET', key.posts, args.jobs[i], args.jobs[i + 2])
  call('HSET', key.recipes, args.jobs[i] .. ' shape', args.jobs[i + 3])
end
