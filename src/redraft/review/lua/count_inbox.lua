-- Counts the sessions that wait for a person.
-- Arguments: #jobs
-- Replies: { all, the count for each job, { name, count } for each batch that has any }

local total, jobs, batches = call('ZCARD', key.inbox), {}, {}
for i, job in ipairs(args.jobs or {}) do jobs[i] = call('ZCARD', key.inbox .. ':job:' .. job) end
for _, id in ipairs(total > 0 and call('ZREVRANGE', key.batches, 0, -1) or {}) do
  local count = call('ZCARD', key.inbox .. ':batch:' .. id)
  if count > 0 then batches[#batches + 1] = { call('HGET', key.batch .. id, 'name') or id, count } end
end
return { total, jobs, batches }
