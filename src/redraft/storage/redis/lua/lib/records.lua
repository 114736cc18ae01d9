-- A session as Python's Record wants it: the time, the fields, the attempts and the last drafts.

local function read(id, drafts)
  local fields = try('HGETALL', key.session .. id)
  if fields.err then return { NOW, { 'status', 'damaged' }, {}, {} } end
  if #fields == 0 then return false end
  local attempts = try('LRANGE', key.attempts .. id, 0, -1)
  if attempts.err then return { NOW, fields, { 'damaged' }, {}, damaged = true } end
  local kept = #attempts > 0 and drafts > 0 and try('LRANGE', key.drafts .. id, -drafts, -1)
  if kept and kept.err then return { NOW, fields, attempts, {}, damaged = true } end
  return { NOW, weighed(fields), weighed(attempts), weighed(kept or {}) }
end

return { read = read }
