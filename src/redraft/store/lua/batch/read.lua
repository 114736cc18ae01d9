-- Reads one batch, or the most recently submitted.
-- Arguments: id, or limit
-- Replies: { id, fields } for each. The fields include `dispatch`, the state of its provider batches

local found = {}
for _, id in ipairs(args.id and { args.id } or call('ZREVRANGE', key.batches, 0, args.limit - 1)) do
  local fields = call('HGETALL', key.batch .. id)
  local dispatch = #fields > 0 and call('HGET', key.dispatch .. id, 'state')
  if dispatch then fields[#fields + 1], fields[#fields + 2] = 'dispatch', dispatch end
  if #fields > 0 then found[#found + 1] = { id, fields } end
end
return found
