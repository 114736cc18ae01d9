-- Loads a session's control fields, and saves them. Saving keeps every counter and index in step
-- with the record, so no transition has to remember to.
-- storage/README.md explains each field, and each `place`.
local unsaved = require 'lib/unsaved'

local CONTROL = {
  'job', 'queue', 'order', 'status', 'reason', 'place', 'seq', 'token', 'version',
  'request', 'lane', 'due', 'expires', 'line', 'woken', 'holds', 'crashes', 'alone', 'wrapping',
  'inbox', 'events', 'attempts', 'tries', 'batch', 'row', 'retired', 'fingerprint', 'logged', 'guilty',
  'rescore', 'overtaken', 'sampled', 'resumed', 'stumbles', 'failed_before', 'unread', 'tenant', 'turn',
  'waited', 'key', 'spilled', 'kept_until', 'delivery', 'urgent', 'stage', 'lines', 'unchecked', 'awake',
}
local NUMERIC = { 'order', 'seq' }
local BLOCKING = {
  error = true, outage = true, rate_limit = true, budget = true, unknown_job = true, unfit_input = true,
}
local OPEN = { queued = true, running = true, waiting = true, paused = true }
local EVENT_LOG_LENGTH, NOW_TEXT = 1000, whole(NOW)

-- Most control fields are absent, and a table of the others alone is quicker to fill.
local ABSENT = { __index = {} }
for _, field in ipairs(CONTROL) do ABSENT.__index[field] = false end

local function blank(id)
  return setmetatable({
    id = id, changed = false, saved_status = false, saved_owed = false, saved_counters = false, news = false,
    job = false, queue = false, order = false, status = false, place = false, seq = false,
    version = false, batch = false, row = false, fingerprint = false, must_copy = false,
  }, ABSENT)
end

local COUNTERS = {
  'sent', 'first', 'blocked', 'fresh', 'late', 'stumbled', 'sampling', 'spilled', 'retired', 'in_line', 'begun',
  'working', 'advancing',
}
local UNCOUNTED, RETIRED = {}, { retired = true }
local OWED = { pending = 'wrapping', behind = 'behind' }

-- The counter that includes its delivery, if that is still owed. The totals, a tenant and a batch each have it.
local function owed(s)
  if not (s.status and s.delivery) then return false end
  if s.delivery == 'undelivered' then return s.delivery end
  return s.wrapping and OWED[s.delivery] or false
end

-- A pipeline's row with several items counts once for each. The open ones end with it.
local function other_lines(s)
  local counts = { other_lines = 0 }
  for status, count in string.gmatch(s.lines, '(%a+)=(%d+)') do
    if FINAL[s.status] and not FINAL[status] then status = s.status end
    counts[status], counts.other_lines = (counts[status] or 0) + count, counts.other_lines + count
  end
  counts.items = counts.waiting
  return counts
end

-- The batch counters that include this session: that of its status, and each of COUNTERS that is true.
local function batch_counters(s)
  local status = s.status
  if not s.batch or not status then return UNCOUNTED end
  if s.retired then return s.stage and UNCOUNTED or RETIRED end
  local at_rest = FINAL[status] or status == 'paused'
  local idle = at_rest or s.reason == 'retry_later'
  local fresh = not (idle or s.stage) and number(s.tries) == 0
  return {
    status = s.stage and 'stage:' .. s.stage .. ':' .. status or status,
    lines = s.lines and other_lines(s),
    sent = s.place == 'queue',
    first = status == 'passed' and s.reason == 'threshold' and number(s.attempts) == 1 and not s.stage,
    blocked = status == 'waiting' and BLOCKING[s.reason],
    fresh = fresh,
    late = fresh and (number(s.stumbles) > 1 or s.failed_before),
    stumbled = s.stumbles and not idle and s.place ~= 'backlog',
    sampling = s.sampled and not at_rest,
    spilled = s.spilled,
    in_line = s.place == 'line',
    begun = not (at_rest or s.stage) and (s.place ~= 'backlog' or s.awake),
    working = s.stage and status == 'running',
    advancing = s.place == 'queue' and s.job == PIPELINE,
  }
end

-- Whether it stands where the database must know of it, which is wherever it may stay for long.
local function is_standing(s) return FINAL[s.status] or s.status == 'paused' or s.spilled or s.place == 'provider' end

local function mark_saved(s, counters)
  s.changed, s.saved_status, s.saved_owed = {}, s.status, owed(s)
  s.saved_counters, s.must_copy = counters or batch_counters(s), is_standing(s)
end

local function set(s, field, value)
  value = value or false
  if s[field] ~= value then s[field], s.changed[field] = value, true end
end

local valid_names = {}

local function is_name(text)
  if text and not valid_names[text] then valid_names[text] = string.find(text, '^[%w_.-]+$') end
  return valid_names[text]
end

-- Gives nil if there is no such session. A damaged one is patched just enough to be failed.
local function load(id)
  local values = try('HMGET', key.session .. id, unpack(CONTROL))
  local s = blank(id)
  if values.err then
    call('DEL', key.session .. id)
  else
    for i = 1, #CONTROL do
      if values[i] then s[CONTROL[i]] = values[i] end
    end
    if not s.status and call('EXISTS', key.session .. id) == 0 then return nil end
  end
  mark_saved(s)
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
  'token', 'job', 'batch', 'wrapping', 'held_tokens', 'held_cost', 'spent_tokens', 'spent_cost', 'tenant', 'turn',
  'key',
}

-- What a model call needs to know of a session, or nil if the lease is lost. It cannot be saved.
local function caller()
  local readable, s = pcall(hashes.read, key.session .. args.id, OF_A_CALL)
  if not readable or s.token ~= args.token then return nil end
  return {
    id = args.id, job = s.job or 'unknown', batch = s.batch, wrapping = s.wrapping, tenant = s.tenant, turn = s.turn,
    key = s.key,
  }
end

local function count(name, amount) hashes.add(key.stats, name, tonumber(amount or 1)) end

-- A user without the right to publish must not fail a script halfway. Its readers poll instead.
local function announce(id, news) try('PUBLISH', key.channel .. id, news) end

local function emit(s, event)
  local log = key.events .. s.id
  if call('RPUSH', log, NOW_TEXT .. ' ' .. event) > EVENT_LOG_LENGTH then call('LPOP', log) end
  set(s, 'events', number(s.events) + 1)
  s.news = s.news or 'event'
end

local function count_owed(s, name, amount)
  if not name then return end
  count(name, amount)
  if s.tenant then hashes.add(key.tenant .. s.tenant, name, amount) end
  if s.batch then hashes.add(key.batch .. s.batch, name, amount) end
end

-- Gives the batch counters that now include it.
local function update_counters(s)
  local was, status = s.saved_status, s.status
  if was ~= status then
    if was then count('sessions:' .. was, -1) end
    if status then count('sessions:' .. status) end
    if s.tenant and was then hashes.add(key.tenant .. s.tenant, was, -1) end
    if s.tenant and status then hashes.add(key.tenant .. s.tenant, status, 1) end
  end
  local now_owed = owed(s)
  if now_owed ~= s.saved_owed then
    count_owed(s, s.saved_owed, -1)
    count_owed(s, now_owed, 1)
  end
  if not s.batch then return end
  local batch, before, after = key.batch .. s.batch, s.saved_counters, batch_counters(s)
  if before.status ~= after.status then
    if before.status then hashes.add(batch, before.status, -1) end
    if after.status then hashes.add(batch, after.status, 1) end
    hashes.add(batch, 'moves', 1)
    -- It may leave room under a target, and the feeder has stopped looking.
    if before.status == 'passed' or before.status == 'paused' then due_by('b:' .. s.batch, NOW) end
  end
  for i = 1, #COUNTERS do
    local name = COUNTERS[i]
    if (not before[name]) ~= (not after[name]) then hashes.add(batch, name, after[name] and 1 or -1) end
  end
  for name, amount in pairs(before.lines or UNCOUNTED) do hashes.add(batch, name, -amount) end
  for name, amount in pairs(after.lines or UNCOUNTED) do hashes.add(batch, name, amount) end
  if before.in_line and not after.in_line then hashes.set(batch, 'held_at', NOW_TEXT) end
  return after
end

-- Has the session copied to the database, with whatever counts it.
local function mark_unsaved(s)
  unsaved.mark(key.session .. s.id)
  if s.batch then unsaved.mark(key.batch .. s.batch) end
  if s.tenant then unsaved.mark(key.tenant .. s.tenant) end
end

-- Whether a stage has news for its row: a verdict or a pause has come, gone or been changed.
local function is_news_of_a_stage(s)
  local was, status = s.saved_status, s.status
  local rests = FINAL[was] or was == 'paused' or FINAL[status] or status == 'paused'
  return rests and not s.retired and (was ~= status or s.changed.best or s.changed.decided)
end

-- lib/places.lua, which requires this, fills it in.
local hooks = {}

local written, dropped = {}, {} -- kept from one save to the next, so that they grow only once

-- `updated` is the time to show as that of its last change: by default now, and with false the old one.
local function save(s, updated)
  local n, gone = 0, 0
  if updated ~= false then written[1], written[2], n = 'updated', updated or NOW_TEXT, 2 end
  for field in pairs(s.changed) do
    local value = s[field]
    if value then
      written[n + 1], written[n + 2], n = field, value, n + 2
    else
      dropped[gone + 1], gone = field, gone + 1
    end
  end
  local record = key.session .. s.id
  if n > 0 then call('HSET', record, unpack(written, 1, n)) end
  if gone > 0 and not s.is_new then call('HDEL', record, unpack(dropped, 1, gone)) end
  local counters = update_counters(s)
  if s.is_new or s.must_copy or is_standing(s) then mark_unsaved(s) end
  if s.news then announce(s.id, s.news) end
  local tells_its_row = s.stage and not args.row_token and is_news_of_a_stage(s)
  s.news, s.is_new = false, nil
  mark_saved(s, counters)
  if tells_its_row then hooks.tell_row(s) end
end

-- Sets fields from a flat list of names and values. An empty value deletes the field.
local function set_all(s, flat)
  for i = 1, flat and #flat or 0, 2 do set(s, flat[i], flat[i + 1] ~= '' and flat[i + 1]) end
end

-- Drops the scorers' checkpoints on the present attempt's draft, which new rules have made void.
-- A deferred call may be hours of waiting, and is kept in case the new rules make the same.
local function forget_scores(s)
  local checkpoints = key.checkpoints .. s.id
  for _, name in ipairs(call('HKEYS', checkpoints)) do
    if string.find(name, '^a/%d+/@score/') or string.find(name, '^a/%d+/scorer:') then
      local deferred = string.match(name, '^(.*)@deferred$')
      if deferred then
        call('HSET', checkpoints, deferred .. '@doubted', 'true')
      elseif not string.find(name, '@doubted$') then
        call('HDEL', checkpoints, name)
      end
    end
  end
end

local function write_checkpoints()
  local checkpoints = args.checkpoints
  if not checkpoints then return end
  for i = 1, #checkpoints, 200 do
    call('HSET', key.checkpoints .. args.id, unpack(checkpoints, i, math.min(i + 199, #checkpoints)))
  end
end

-- Keeps a row's result from before a rerun, as `stored_previous` in redis/changes.py spells it.
local function keep_previous(s, previous, source)
  unsaved.log(s, 'replaced', { 'snapshot', previous, 'source', source })
  set(s, 'has_previous', 1)
end

-- Writes an Update (core/change.py).
-- Arguments: #fields, #checkpoints, #rescored, forget_scores, previous and source, rechecked
local function update(s)
  set_all(s, args.fields)
  if args.forget_scores then forget_scores(s) end
  write_checkpoints()
  for i = 1, args.rescored and #args.rescored or 0, 2 do
    call('LSET', key.attempts .. s.id, args.rescored[i], args.rescored[i + 1])
    unsaved.log(s, 'score', { 'detail', args.rescored[i + 1] })
  end
  if args.previous then keep_previous(s, args.previous, args.source) end
  if args.rechecked then set(s, 'rechecked', unsaved.next_revision()) end
end

return {
  blank = blank,
  mark_saved = mark_saved,
  set = set,
  load = load,
  owns_lease = owns_lease,
  caller = caller,
  count = count,
  announce = announce,
  emit = emit,
  update_counters = update_counters,
  mark_unsaved = mark_unsaved,
  save = save,
  keep_previous = keep_previous,
  set_all = set_all,
  update = update,
  write_checkpoints = write_checkpoints,
  forget_scores = forget_scores,
  owed = owed,
  batch_counters = batch_counters,
  hooks = hooks,
  COUNTERS = COUNTERS,
  BLOCKING = BLOCKING,
}
