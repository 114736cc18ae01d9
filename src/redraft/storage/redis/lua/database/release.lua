-- Forgets what the database has committed, unless it has changed since collect.lua read it.
-- Arguments: revision (of that reading), through (the id of its last entry), #names (of other keys),
--   #open (sessions that stay in Redis), #at_rest (id, the batch whose backlog has it or '', ...)
local resting = require 'lib/resting'

local revision, saved = tonumber(args.revision), {}

local function is_unchanged(name)
  local marked_at = call('ZSCORE', key.unsaved, name)
  if not marked_at or tonumber(marked_at) > revision then return false end
  if number(call('HGET', key.remarked, name)) > revision then
    call('ZADD', key.unsaved, whole(revision + 1), name)
    return false
  end
  saved[#saved + 1] = name
  return true
end

for _, name in ipairs(args.names or {}) do is_unchanged(name) end
for _, id in ipairs(args.open or {}) do is_unchanged('session:' .. id) end
for i = 1, args.at_rest and #args.at_rest or 0, 2 do
  local id, batch = args.at_rest[i], args.at_rest[i + 1]
  if is_unchanged('session:' .. id) then
    resting.delete(id)
    resting.note_departure(id, revision)
    if batch ~= '' then try('ZREM', key.backlog .. batch, id) end
  end
end
if #saved > 0 then
  call('ZREM', key.unsaved, unpack(saved))
  call('HDEL', key.remarked, unpack(saved))
end
if args.through then call('XTRIM', key.history, 'MINID', args.through .. '-1') end
if call('XLEN', key.history) == 0 then call('DEL', key.history) end
call('DEL', key.saving)
if hashes.read(key.database, { 'problem' }).problem then call('HDEL', key.database, 'problem') end
