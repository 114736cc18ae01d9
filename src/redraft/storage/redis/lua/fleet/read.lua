-- Reads the live workers, and what has been said of one job.
-- Arguments: job
-- Replies: { each worker's JSON, the job spec that was announced last,
--   for each worker { when its heartbeat expires, its own job specs }, now }
local workers, described = {}, {}
local alive = call('ZRANGEBYSCORE', key.alive, NOW, '+inf', 'WITHSCORES')
for i = 1, #alive, 2 do
  workers[#workers + 1] = call('HGET', key.workers, alive[i])
  if args.job then described[#described + 1] = { alive[i + 1], call('HGET', key.described, alive[i]) } end
end
return { workers, args.job and call('HGET', key.job_specs, args.job) or false, described, NOW }
