-- Moves a session from one place to another. An open session is always in exactly one.
local holds = require 'lib/holds'
local memory = require 'lib/memory'
local outboxes = require 'lib/outboxes'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local SAMPLED_STAGE_RANK, SAMPLE_RANK, STAGE_RANK, QUEUE = -3, -2, -0.25, { 'queue' }
local OF_THE_PLACE = {
  'place', 'token', 'lane', 'due', 'expires', 'line', 'woken', 'alone', 'logged', 'overtaken', 'spilled',
}
-- Redis keeps so many of a backlog's first attempts, and as many of its retries.
local WINDOW, SMALL_WINDOW = 10000, 50

local function unlist(s) sessions.set(s, 'inbox', false) end

-- Entries sort as text: by `rank`, then oldest first. The session's next move takes it out again.
local function list_in_inbox(s, rank)
  if not s.waited then sessions.set(s, 'waited', 'yes') end
  sessions.set(s, 'inbox', string.format('%s:%015.0f:%s', rank, number(s.order), s.id))
end

local function tenant_backlog(tenant, queue) return key.backlog .. tenant .. ':' .. queue end

local function leave_tenant_backlog(tenant, queue, id)
  local backlog = tenant_backlog(tenant, queue)
  hashes.add(key.stats, 'backlog:' .. queue, -call('ZREM', backlog, id))
  if call('EXISTS', backlog) == 0 then call('ZREM', key.turns .. queue, tenant) end
end

local function leave(s)
  if s.place == 'queue' and s.lane then
    call('ZREM', key.tickets .. s.lane, s.id)
  elseif s.place == 'backlog' and s.batch then
    call('ZREM', key.backlog .. s.batch, s.id)
  elseif s.place == 'backlog' and s.tenant then
    leave_tenant_backlog(s.tenant, s.queue, s.id)
  elseif s.place == 'lease' then
    holds.forfeit_holds(s)
    local is_taken = s.token and s.token ~= args.token
    if s.wrapping and (is_taken or (s.token and args.lingers)) then
      -- A request that is on its way cannot be called back. So the run goes on to its end, and no
      -- later delivery starts before that.
      local lease_left = number(call('ZSCORE', key.due, s.id)) - NOW
      call('SET', key.posting .. s.id, s.token, 'PX', whole(math.max(lease_left, 1000)))
    elseif is_taken then
      -- Someone else ended the lease. Its worker hears within one tick and stops the run.
      local notices = key.fenced .. string.match(s.token, '^[^:]*')
      call('RPUSH', notices, s.token)
      call('PEXPIRE', notices, 10000)
    end
  elseif s.place == 'provider' and call('HEXISTS', key.session .. s.id, 'deferred') == 1 then
    outboxes.nudge(outboxes.owner_of(s), 'left')
  end
  if s.place == 'parked' then sessions.set(s, 'resumed', 1) end
  if s.place and s.place ~= 'backlog' then call('ZREM', key.due, s.id) end
  if s.line then call('ZREM', key.line .. s.line, s.id) end
  if s.inbox and not s.wrapping then unlist(s) end -- it stays in the inbox through its post steps
  for i = 1, #OF_THE_PLACE do
    if s[OF_THE_PLACE[i]] then sessions.set(s, OF_THE_PLACE[i], false) end
  end
end

-- A session still moves while its post steps run, but its verdict or its pause stays.
local function set_status(s, status, reason)
  if FINAL[s.status] or s.wrapping then return end
  sessions.set(s, 'status', status)
  sessions.set(s, 'reason', reason)
end

-- Celery's message protocol 2 in kombu's envelope. Names need no escaping: see check_name.
local function message(s, queue)
  local task_id = s.id .. '-' .. s.seq
  return '{"body":"[[\\"' .. s.job .. '\\",\\"' .. s.id .. '\\",' .. s.seq .. '],{},null]",'
    .. '"content-type":"application/json","content-encoding":"utf-8",'
    .. '"headers":{"task":"redraft.pass","id":"' .. task_id .. '","shadow":"' .. s.job
    .. '","argsrepr":"' .. s.id .. '"},"properties":{"delivery_tag":"' .. task_id
    .. '","delivery_info":{"exchange":"","routing_key":"' .. queue .. '"}}}'
end

-- Sends a message and notes its position in the lane. The due index compares positions with the
-- lane's length to tell which messages are gone, so one that is merely queued is never repeated.
local function enqueue(s, first)
  leave(s)
  local queue = s.batch and hashes.read(key.batch .. s.batch, QUEUE).queue or s.queue
  local lane = s.batch and queue .. BULK or queue
  sessions.set(s, 'seq', s.seq + 1)
  local ticket
  if first then
    local length = call('RPUSH', key.broker .. lane, message(s, queue))
    ticket = hashes.count(key.lanes, lane, 0) - length + 1
    hashes.set(key.lanes, lane, ticket + length - 1) -- the due index watches only the lanes that are listed
  else
    call('LPUSH', key.broker .. lane, message(s, queue))
    ticket = hashes.count(key.lanes, lane, 1)
  end
  call('ZADD', key.tickets .. lane, ticket, s.id)
  sessions.set(s, 'place', 'queue')
  sessions.set(s, 'lane', lane)
  set_status(s, 'queued', false)
end

-- A sample goes first, then rows that only need new scores, then those with the fewest attempts.
-- Among those, rows that failed in an earlier run go last.
-- The feeder takes a pipeline's stages, and its rows that are awake, before all of them, by their own ranks.
local function rank(s)
  if s.stage or s.awake then return s.sampled and SAMPLED_STAGE_RANK or STAGE_RANK end
  local last = s.failed_before and 0.5 or 0
  if s.sampled then return SAMPLE_RANK + last end
  if s.rescore then return -1 + last end
  return number(s.tries) + last
end

local function backlog_score(s) return rank(s) * WORD + number(s.row) end

local function window() return memory.is_short() and SMALL_WINDOW or WINDOW end

-- A row beyond the window is spilled: it waits in the database, until batches/feeding.py fetches it.
local function join_backlog(s)
  local backlog, score = key.backlog .. s.batch, backlog_score(s)
  local last = (s.stage or s.awake) and -1 or WORD - 1
  local alike = score < WORD and call('ZCOUNT', backlog, '-inf', last) or call('ZCOUNT', backlog, WORD, '+inf')
  sessions.set(s, 'spilled', alike >= SMALL_WINDOW and alike >= window() and whole(score))
  call('ZADD', backlog, score, s.id)
  due_by('b:' .. s.batch, NOW)
end

-- Its position among those of its tenant: the urgent first, and then the oldest.
local function position(s) return s.urgent and s.order - WORD or s.order end

local function others_wait(queue) return call('EXISTS', key.broker .. queue, key.turns .. queue) > 0 end

-- A tenant that had nothing waiting goes before the one that has just had a turn. See lib/turns.lua.
local function join_tenant_backlog(s)
  call('ZADD', tenant_backlog(s.tenant, s.queue), position(s), s.id)
  call('ZADD', key.turns .. s.queue, 'NX', hashes.count(key.stats, 'turn', 0) - 0.5, s.tenant)
  hashes.add(key.stats, 'backlog:' .. s.queue, 1)
  hashes.set(key.lanes, s.queue, hashes.count(key.lanes, s.queue, 0)) -- so that the due index watches it
end

local function make_ready(s)
  local has_backlog
  if s.batch then has_backlog = not s.wrapping else has_backlog = s.tenant and others_wait(s.queue) end
  if not has_backlog then return enqueue(s, s.urgent) end
  leave(s)
  if s.batch then
    join_backlog(s)
  else
    join_tenant_backlog(s)
  end
  sessions.set(s, 'place', 'backlog')
  set_status(s, 'queued', false)
end

local function set_timer(s, delay, expires)
  sessions.set(s, 'due', NOW + delay)
  sessions.set(s, 'expires', expires)
  call('ZADD', key.due, s.due, s.id)
end

local function sleep(s, delay, reason, expires)
  leave(s)
  sessions.set(s, 'place', 'timer')
  set_timer(s, delay, expires)
  set_status(s, 'waiting', reason)
end

-- Its calls may all have come back while its run was ending.
local function wait_for_provider(s)
  if call('HEXISTS', key.session .. s.id, 'deferred') == 0 then return make_ready(s) end
  leave(s)
  sessions.set(s, 'place', 'provider')
  set_status(s, 'waiting', 'at_provider')
end

local function park(s, reason, score)
  leave(s)
  sessions.set(s, 'place', 'parked')
  set_status(s, 'paused', reason)
  s.news = 'settled'
  if s.job == PIPELINE then return end -- it is its stage that a person decides on
  if reason == 'review' or reason == 'question' then list_in_inbox(s, string.format('%.6f', number(score))) end
end

local function wait_for_stages(s)
  leave(s)
  sessions.set(s, 'place', 'stages')
  set_status(s, 'waiting', 'stages')
end

-- Has an open row of a pipeline look at its stages. That calls no model, so it skips the backlog.
-- `news` is the id of a stage that has changed, or '*' for several.
local function advance(row, news)
  sessions.set(row, 'awake', (row.awake or '-') .. (news and ' ' .. news or ''))
  if row.place == 'lease' then
    sessions.set(row, 'overtaken', 1)
  elseif row.place == 'stages' or row.place == 'backlog' then
    enqueue(row, true)
  end
  sessions.save(row, false)
end

local function row_of(stage) return string.match(stage.id, '^[^.]*') end

-- A row at rest may be only in the database, so its batch keeps a note until someone has fetched it.
function sessions.hooks.tell_row(stage)
  local id, batch = row_of(stage), key.batch .. stage.batch
  local row = sessions.load(id)
  if row and not (FINAL[row.status] or row.place == 'parked') then return advance(row, stage.id) end
  if stage.status == 'cancelled' or stage.reason == 'deadline' then return end
  local is_new = call('HSETNX', batch, 'woken:' .. id, stage.id)
  if is_new == 0 then call('HSET', batch, 'woken:' .. id, '*') end
  hashes.add(batch, 'woken', is_new)
  unsaved.mark(batch)
  due_by('b:' .. stage.batch, NOW)
end

return {
  wait_for_stages = wait_for_stages,
  advance = advance,
  row_of = row_of,
  tenant_backlog = tenant_backlog,
  leave_tenant_backlog = leave_tenant_backlog,
  position = position,
  window = window,
  leave = leave,
  set_status = set_status,
  enqueue = enqueue,
  make_ready = make_ready,
  set_timer = set_timer,
  sleep = sleep,
  wait_for_provider = wait_for_provider,
  park = park,
  list_in_inbox = list_in_inbox,
  unlist = unlist,
  SAMPLE_RANK = SAMPLE_RANK,
  STAGE_RANK = STAGE_RANK,
  SAMPLED_STAGE_RANK = SAMPLED_STAGE_RANK,
}
