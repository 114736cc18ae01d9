-- Reads one batch, or the most recently submitted.
-- Arguments: id, or limit
-- Replies: { id, fields } for each. The fields include `dispatch`, the state of its provider
--   batches, `problem` if the database takes nothing, and `no_disk` if Redis cannot save

local found = {}
for _, id in ipairs(args.id and { args.id } or call('ZREVRANGE', key.batches, 0, args.limit - 1)) do
  local fields = call('HGETALL', key.batch .. id)
  local function add(name, value)
    if value then fields[#fields + 1], fields[#fields + 2] = name, tostring(value) end
  end
  if #fields > 0 then
    add('dispatch', call('HGET', key.dispatch .. id, 'state'))
    add('problem', hashes.read(key.database, { 'problem' }).problem)
    add('no_disk', cannot_save())
    found[#found + 1] = { id, fields }
  end
end
return found
