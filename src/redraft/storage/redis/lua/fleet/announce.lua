-- A worker's heartbeat. Without `info`, it takes the worker off the list.
-- Arguments: worker, info, lease, #jobs (name, job spec, post steps, draft schema, input type, ...),
--   described (the job specs by name, as JSON), guest
-- A guest serves one `redraft run`, so its job specs say nothing about the fleet's.
local unsaved = require 'lib/unsaved'

local function describe(name, field, value)
  if call('HGET', name, field) == value then return end
  call('HSET', name, field, value)
  unsaved.mark(name)
end

-- With the time at which it took the place of another.
local function note_input_type(job, hash)
  local known = call('HGET', key.job_specs, job .. ' input')
  if known and string.match(known, '^%x*') == hash then return end
  describe(key.job_specs, job .. ' input', hash .. ' ' .. (known and whole(NOW) or 0))
end

local function unlist(worker)
  call('ZREM', key.alive, worker)
  call('HDEL', key.workers, worker)
  call('HDEL', key.described, worker)
end

for _, gone in ipairs(call('ZRANGEBYSCORE', key.alive, '-inf', NOW)) do unlist(gone) end
if args.info then
  call('HSET', key.workers, args.worker, args.info)
  call('ZADD', key.alive, NOW + args.lease, args.worker)
  if args.described then call('HSET', key.described, args.worker, args.described) end
else
  unlist(args.worker)
  call('DEL', key.fenced .. args.worker)
end
for i = 1, #(args.jobs or {}), 5 do
  local job = args.jobs[i]
  if not args.guest then
    describe(key.job_specs, job, args.jobs[i + 1])
    note_input_type(job, args.jobs[i + 4])
  end
  if not (args.guest and call('HEXISTS', key.posts, job) == 1) then describe(key.posts, job, args.jobs[i + 2]) end
  describe(key.job_specs, job .. ' shape', args.jobs[i + 3])
end
