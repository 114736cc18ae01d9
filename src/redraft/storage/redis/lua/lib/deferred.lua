-- A deferred call: one that waits in an outbox, or is in a provider's batch. storage/README.md has its fields.
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local FIELDS = {
  'session', 'order', 'job', 'key', 'entry', 'batch', 'created', 'kind', 'tokens', 'cost', 'sent_in', 'detached',
  'tenant', 'spare',
}

-- Nil if it has been settled. Its `session`, `batch` and `tenant` are false if they have since started afresh.
local function load(id)
  local values, c = call('HMGET', key.call .. id, unpack(FIELDS)), { id = id }
  if not values[1] then return nil end
  for i, field in ipairs(FIELDS) do c[field] = values[i] end
  c.row, c.was = c.session, { id = c.session, job = c.job, batch = c.batch ~= '' and c.batch, tenant = c.tenant }
  c.session = try('HGET', key.session .. c.session, 'order') == c.order and c.session
  c.batch = c.batch ~= '' and hashes.read(key.batch .. c.batch, { 'created' }).created == c.created and c.batch
  if c.tenant and not c.was.batch then
    c.tenant = hashes.read(key.tenant .. c.tenant, { 'created' }).created == c.created and c.tenant
  end
  return c
end

local function names(mark, id) return type(mark) == 'string' and string.sub(mark, 2, #id + 1) == id end

-- Its session's checkpoint still names it. A wipe, a rerun or a deadline takes that away.
local function is_named(c) return c.session and names(try('HGET', key.checkpoints .. c.session, c.key), c.id) end

-- Its session waits for it and, unless it has been sent, still has batch delivery.
local function is_wanted(c)
  if not is_named(c) then return false end
  local v = call('HMGET', key.session .. c.session, 'status', 'policy')
  return not FINAL[v[1]] and (c.sent_in or not v[2] or string.find(v[2], '"delivery":"batch"', 1, true))
end

-- Gives its session the result, and wakes that if it waits for no other call.
local function detach(c, result)
  unsaved.mark(key.call .. c.id)
  if call('EXISTS', key.session .. c.row) == 1 then unsaved.mark(key.session .. c.row) end
  if c.spare and names(try('HGET', key.checkpoints .. c.row, c.spare), c.id) then
    call('HSET', key.checkpoints .. c.row, c.spare, result)
  end
  if c.detached or not c.session then return end
  if is_named(c) then call('HSET', key.checkpoints .. c.session, c.key, result) end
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

local function id_in(mark) return string.match(mark, '^"(%x+) ') end

-- A row that starts afresh keeps its deferred calls as spares, in case a rerun goes back to the same
-- request. Gives the checkpoints for them, under the keys that engine/deferring.py looks for.
local function spares_of(id)
  local checkpoints, spares = key.checkpoints .. id, {}
  for _, name in ipairs(try('HKEYS', checkpoints)) do
    local checkpoint, kind = string.match(name, '^(.*)@(%a+)$')
    local value = call('HGET', checkpoints, name)
    local request, read
    if kind == 'spare' and value ~= 'null' then
      spares[name] = value
    elseif kind == 'deferred' then
      request = string.match(value, '^"%x+ (%x+) ') or string.match(value, '^{"terms": %[.-, "(%x+) ')
    elseif kind == 'asked' then
      read = call('HGET', checkpoints, checkpoint)
      request = read and string.match(value, '%x+')
    end
    if request then spares[request .. '/' .. checkpoint .. '@spare'] = read and '{"read":' .. read .. '}' or value end
  end
  for name, value in pairs(spares) do
    local away = id_in(value) and key.call .. id_in(value)
    if away and call('EXISTS', away) == 1 then
      call('HSET', away, 'spare', name)
      unsaved.mark(away)
    end
  end
  return spares
end

-- Makes a spare that is still away, or has only just come back, the session's call again.
local function adopt(s, spare, checkpoint, order)
  local checkpoints, record = key.checkpoints .. s.id, key.session .. s.id
  local value = call('HGET', checkpoints, spare) or 'null'
  local c = id_in(value) and load(id_in(value))
  if c and not c.detached then
    call('HSET', key.call .. c.id, 'order', order, 'key', checkpoint)
    call('HDEL', key.call .. c.id, 'spare')
    unsaved.mark(key.call .. c.id)
    hashes.add(record, 'deferred', 1)
    hashes.add(record, 'held_tokens', tonumber(c.tokens))
    hashes.add(record, 'held_cost', tonumber(c.cost))
  elseif string.sub(value, 1, 1) ~= '{' then
    return false
  end
  sessions.write_checkpoints()
  call('HSET', checkpoints, checkpoint, value)
  call('HDEL', checkpoints, spare)
  return true
end

return { load = load, is_wanted = is_wanted, detach = detach, spares_of = spares_of, adopt = adopt }
