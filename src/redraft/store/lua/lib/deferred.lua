-- A deferred call: one that waits in an outbox, or is in a provider's batch. docs/storage.md has its fields.
local places = require 'lib/places'
local sessions = require 'lib/sessions'

local FIELDS = {
  'session', 'order', 'job', 'key', 'entry', 'batch', 'created', 'kind', 'tokens', 'cost', 'sent_in', 'detached',
  'tenant',
}

-- Nil if it has been settled. Its `session`, `batch` and `tenant` are false if they have since started afresh.
local function load(id)
  local values, c = call('HMGET', key.call .. id, unpack(FIELDS)), { id = id }
  if not values[1] then return nil end
  for i, field in ipairs(FIELDS) do c[field] = values[i] end
  c.session = try('HGET', key.session .. c.session, 'order') == c.order and c.session
  c.batch = c.batch ~= '' and hashes.read(key.batch .. c.batch, { 'created' }).created == c.created and c.batch
  c.tenant = c.tenant and hashes.read(key.tenant .. c.tenant, { 'created' }).created == c.created and c.tenant
  return c
end

-- Its session's checkpoint still names it. A wipe, a rerun or a deadline takes that away.
local function is_named(c)
  local mark = c.session and try('HGET', key.journal .. c.session, c.key)
  return type(mark) == 'string' and string.sub(mark, 2, #c.id + 1) == c.id
end

-- Its session waits for it and, unless it has been sent, still has batch delivery.
local function is_wanted(c)
  if not is_named(c) then return false end
  local v = call('HMGET', key.session .. c.session, 'status', 'policy')
  return not FINAL[v[1]] and (c.sent_in or not v[2] or string.find(v[2], '"delivery":"batch"', 1, true))
end

-- Gives its session the result, and wakes that if it waits for no other call.
local function detach(c, result)
  if c.detached or not c.session then return end
  if is_named(c) then call('HSET', key.journal .. c.session, c.key, result) end
  call('HSET', key.call .. c.id, 'detached', 1)
  if hashes.count(key.session .. c.session, 'deferred', -1) > 0 then return end
  call('HDEL', key.session .. c.session, 'deferred')
  local s = sessions.load(c.session)
  if s.place ~= 'provider' then return end
  -- Where money is short, a row that has paid for its draft goes before those that have not.
  local in_waves = c.batch and hashes.read(key.batch .. c.batch, { 'in_waves' }).in_waves
  if in_waves then places.enqueue(s) else places.make_ready(s) end
  sessions.save(s)
end

return { load = load, is_wanted = is_wanted, detach = detach }
