-- Reads one part of what workers say of a job or, without a job, the names of all.
-- Arguments: job, part (shape or input)
-- Replies: { the part, names }
if args.job then return { call('HGET', key.job_specs, args.job .. ' ' .. args.part), {} } end

local NOT_OF_A_JOB = { sessions = true, backlog = true }

local names = call('HKEYS', key.posts)
for _, counter in ipairs(call('HKEYS', key.stats)) do
  local kind, name = string.match(counter, '^(%a+):([^:]+)')
  if kind and not NOT_OF_A_JOB[kind] then names[#names + 1] = name end
end
return { false, names }
