-- Reads one batch, or the most recently submitted.
-- Arguments: id, or limit
-- Replies: { id, fields } for each

local found = {}
for _, id in ipairs(args.id and { args.id } or call('ZREVRANGE', key.batches, 0, args.limit - 1)) do
  local fields = call('HGETALL', key.batch .. id)
  if #fields > 0 then found[#found + 1] = { id, fields } end
end
return found
