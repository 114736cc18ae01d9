-- Loads a session's control fields, and saves them. Saving keeps every counter and index in step
-- with the record, so no transition has to remember to.
--
-- docs/storage.md explains each field. `status` is what a caller sees.
-- `place` is what will move the session next:
--   queue    a Celery message, watched by a ticket      lease   a worker, until the lease runs out
--   backlog  its batch's feeder                         timer   the due index
--   line     its turn at a shared resource              parked  a person, a caller or a deadline

local CONTROL = {
  'format', 'job', 'queue', 'order', 'status', 'reason', 'place', 'seq', 'token', 'version',
  'request', 'lane', 'due', 'expires', 'line', 'woken', 'holds', 'crashes', 'alone', 'wrapping',
  'inbox', 'events', 'attempts', 'tries', 'batch', 'row', 'retired', 'fingerprint', 'logged', 'guilty',
  'rescore', 'overtaken', 'sampled', 'resumed', 'stumbles', 'failed_before',
}
local NUMERIC = { 'format', 'order', 'seq' }
local BLOCKING = { error = true, outage = true, rate_limit = true, budget = true, unknown_job = true }
local OPEN = { queued = true, running = true, waiting = true, paused = true }
local EVENT_LOG_LENGTH = 1000

local function index_of(status)
  return key.index .. ((FINAL[status] or status == 'paused') and status or 'open')
end

-- The batch counters that include this session.
local function batch_counters(s)
  if not s.batch or s.retired or not s.status then return {} end
  local counters = { [s.status] = true }
  if s.wrapping then counters.wrapping = true end
  if s.place == 'queue' then counters.sent = true end
  if s.status == 'passed' and s.reason == 'threshold' and number(s.attempts) == 1 then
    counters.first = true
  end
  if s.status == 'waiting' and BLOCKING[s.reason] then counters.blocked = true end
  local idle = FINAL[s.status] or s.status == 'paused' or s.reason == 'retry_later'
  if not idle and number(s.tries) == 0 then counters.fresh = true end
  if counters.fresh and (number(s.stumbles) > 1 or s.failed_before) then counters.late = true end
  if s.stumbles and not idle and s.place ~= 'backlog' then counters.stumbled = true end
  if s.sampled and not FINAL[s.status] and s.status ~= 'paused' then counters.sampling = true end
  return counters
end

local function mark_saved(s, counters)
  s.changed, s.saved_status, s.saved_wrapping = {}, s.status, s.wrapping == 'yes'
  s.saved_counters = counters or s.batch and batch_counters(s)
end

local function set(s, field, value)
  value = value or false
  if s[field] ~= value then s[field], s.changed[field] = value, true end
end

local function is_name(text) return text and string.find(text, '^[%w_.-]+$') end

-- Gives nil if there is no such session. A damaged one is patched just enough to be failed.
local function load(id)
  local values = try('HMGET', key.session .. id, unpack(CONTROL))
  local s = { id = id }
  if values.err then
    call('DEL', key.session .. id)
  else
    for i = 1, #CONTROL do s[CONTROL[i]] = values[i] end
    if not s.status and call('EXISTS', key.session .. id) == 0 then return nil end
  end
  mark_saved(s)
  if number(s.format) > FORMAT and s.status then return s end -- not ours to judge
  for _, field in ipairs(NUMERIC) do
    if not tonumber(s[field] or '') then s.damaged = true; set(s, field, 1) end
  end
  if not is_name(s.job) then s.damaged = true; set(s, 'job', 'unknown') end
  if not is_name(s.queue) then s.damaged = true; set(s, 'queue', 'default') end
  if not (OPEN[s.status] or FINAL[s.status]) or (OPEN[s.status] and not s.place) then
    s.damaged = true
    set(s, 'status', 'queued')
  end
  return s
end

local function owns_lease(s) return s and s.place == 'lease' and s.token == args.token end

local OF_A_CALL = {
  'token', 'job', 'batch', 'wrapping', 'held_tokens', 'held_cost', 'spent_tokens', 'spent_cost',
}

-- What a model call needs to know of a session, or nil if the lease is lost. It cannot be saved.
local function caller()
  local readable, s = pcall(hashes.read, key.session .. args.id, OF_A_CALL)
  if not readable or s.token ~= args.token then return nil end
  return { id = args.id, job = s.job or 'unknown', batch = s.batch, wrapping = s.wrapping }
end

local function count(name, amount) hashes.add(key.stats, name, tonumber(amount or 1)) end

local function emit(s, event)
  local log = key.events .. s.id
  if call('RPUSH', log, NOW .. ' ' .. event) > EVENT_LOG_LENGTH then call('LPOP', log) end
  set(s, 'events', number(s.events) + 1)
  s.news = s.news or 'event'
end

-- Gives the batch counters that now include it.
local function update_counters(s)
  local was, status = s.saved_status, s.status
  if was ~= status then
    if was == 'running' or was == 'waiting' then count(was, -1) end
    if status == 'running' or status == 'waiting' then count(status) end
    local from, to = was and index_of(was), status and index_of(status)
    if from ~= to then
      if from then call('ZREM', from, s.id) end
      if to then call('ZADD', to, s.order, s.id) end
    end
  end
  local wrapping = status and s.wrapping == 'yes'
  if wrapping ~= s.saved_wrapping then count('wrapping', wrapping and 1 or -1) end
  if not s.batch then return end
  local batch, before, after = key.batch .. s.batch, s.saved_counters or {}, batch_counters(s)
  for name in pairs(before) do
    if not after[name] then hashes.add(batch, name, -1) end
  end
  for name in pairs(after) do
    if not before[name] then hashes.add(batch, name, 1) end
  end
  return after
end

-- `updated` is the time to show as that of its last change: by default now, and with false the old one.
local function save(s, updated)
  local written, dropped = updated == false and {} or { 'updated', updated or NOW }, {}
  for field in pairs(s.changed) do
    if s[field] then
      written[#written + 1] = field
      written[#written + 1] = s[field]
    else
      dropped[#dropped + 1] = field
    end
  end
  if #written > 0 then call('HSET', key.session .. s.id, unpack(written)) end
  if #dropped > 0 then call('HDEL', key.session .. s.id, unpack(dropped)) end
  local counters = update_counters(s)
  if s.news then call('PUBLISH', key.channel .. s.id, s.news) end
  s.news = nil
  mark_saved(s, counters)
end

-- Sets fields from a flat list of names and values. An empty value deletes the field.
local function set_all(s, flat)
  for i = 1, #(flat or {}), 2 do set(s, flat[i], flat[i + 1] ~= '' and flat[i + 1]) end
end

-- A format never falls. A batch has the highest of its rows', so an older client can leave it alone.
local function raise_batch_format(id, needed)
  if number(needed) > math.max(1, number(hashes.read(key.batch .. id, { 'format' }).format)) then
    hashes.set(key.batch .. id, 'format', needed)
  end
end

local function raise_format(s, needed)
  if not needed or tonumber(needed) <= number(s.format) then return end
  set(s, 'format', needed)
  if s.batch then raise_batch_format(s.batch, needed) end
end

-- Drops the scorers' checkpoints on the present attempt's draft, which new rules have made void.
local function forget_scores(s)
  for _, name in ipairs(call('HKEYS', key.journal .. s.id)) do
    if string.find(name, '^a/%d+/@score/') or string.find(name, '^a/%d+/scorer:') then
      call('HDEL', key.journal .. s.id, name)
    end
  end
end

local function write_journal()
  local journal = args.journal or {}
  for i = 1, #journal, 200 do call('HSET', key.journal .. args.id, unpack(journal, i, math.min(i + 199, #journal))) end
end

-- Writes an Update (session/change.py). Arguments: #fields, #journal, #rescored, forget_scores, format
local function update(s)
  set_all(s, args.fields)
  if args.forget_scores then forget_scores(s) end
  write_journal()
  for i = 1, #(args.rescored or {}), 2 do call('LSET', key.attempts .. s.id, args.rescored[i], args.rescored[i + 1]) end
  raise_format(s, args.format)
end

return {
  index_of = index_of,
  mark_saved = mark_saved,
  set = set,
  load = load,
  owns_lease = owns_lease,
  caller = caller,
  count = count,
  emit = emit,
  update_counters = update_counters,
  save = save,
  set_all = set_all,
  raise_batch_format = raise_batch_format,
  raise_format = raise_format,
  update = update,
  write_journal = write_journal,
  forget_scores = forget_scores,
  CONTROL = CONTROL,
  BLOCKING = BLOCKING,
}
