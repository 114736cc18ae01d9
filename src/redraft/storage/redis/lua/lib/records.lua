-- A session as Python's Record wants it: the time, the fields, the attempts and the last drafts.
local packing = require 'lib/packing'

local function fields_and_attempts(id)
  local fields, batch, packed = try('HGETALL', key.session .. id), nil, nil
  if fields.err then return nil end
  for i = 1, #fields, 2 do
    if fields[i] == 'batch' then batch = fields[i + 1] elseif fields[i] == 'packed' then packed = true end
  end
  if not packed then return fields, #fields > 0 and try('LRANGE', key.attempts .. id, 0, -1) end
  local row = packing.read(id, batch)
  if not row then return nil end
  local all = row.fields
  for i = 1, #fields, 2 do
    if fields[i] ~= 'progress' then all[#all + 1], all[#all + 2] = fields[i], fields[i + 1] end
  end
  return all, row.attempt
end

local function read(id, drafts)
  local fields, attempts = fields_and_attempts(id)
  if not fields then return { NOW, { 'status', 'damaged' }, {}, {} } end
  if #fields == 0 then return false end
  if attempts.err then return { NOW, fields, { 'damaged' }, {}, damaged = true } end
  local kept = #attempts > 0 and drafts > 0 and try('LRANGE', key.drafts .. id, -drafts, -1)
  if kept and kept.err then return { NOW, fields, attempts, {}, damaged = true } end
  return { NOW, weighed(fields), weighed(attempts), weighed(kept or {}) }
end

return { read = read }
