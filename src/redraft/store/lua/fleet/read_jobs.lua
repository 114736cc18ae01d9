-- Reads one job's shape or, without a job, the names of all.
-- Arguments: job
-- Replies: { the shape, names }
if args.job then return { call('HGET', key.recipes, args.job .. ' shape'), {} } end

local names = call('HKEYS', key.posts)
for _, counter in ipairs(call('HKEYS', key.stats)) do
  names[#names + 1] = string.match(counter, '^%a+:([^:]+)')
end
return { false, names }
