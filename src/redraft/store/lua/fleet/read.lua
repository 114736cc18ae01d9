-- Reads the live workers, and one job's recipe.
-- Arguments: job
-- Replies: { each worker's JSON, recipe }

local workers = {}
for _, name in ipairs(call('ZRANGEBYSCORE', key.alive, NOW, '+inf')) do
  workers[#workers + 1] = call('HGET', key.workers, name)
end
return { workers, args.job and call('HGET', key.recipes, args.job) or false }
