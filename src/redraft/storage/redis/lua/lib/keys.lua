-- Every key. Those that end in ':' take an id or a name.
local key = {
  session = NS .. ':session:',    -- hash: the record, until it is at rest
  attempts = NS .. ':attempts:',  -- list: one JSON record for each attempt
  drafts = NS .. ':drafts:',      -- list: the latest attempts' drafts
  checkpoints = NS .. ':journal:', -- hash: each checkpoint's value
  holds = NS .. ':holds:',        -- hash: budget reserved for calls in flight
  posting = NS .. ':posting:',    -- string: the token of a run that has lost its session, but still runs post steps
  events = NS .. ':events:',      -- list: the capped event log
  channel = NS .. ':changed:',    -- pub/sub: wakes a session's readers
  due = NS .. ':due',             -- zset: everything that must happen at a time
  failing = NS .. ':failing',     -- hash: the due entries that the due index cannot carry out, and why
  broker = NS .. ':celery:',      -- list: Celery's messages for one lane of a queue
  lanes = NS .. ':lanes',         -- hash: how many messages each lane has been given
  tickets = NS .. ':tickets:',    -- zset: each queued session's position in its lane
  line = NS .. ':line:',          -- zset: sessions that wait for one shared resource
  pace = NS .. ':pace',           -- hash: the time between two wake-ups of each line
  rate = NS .. ':rate:',          -- hash: one model's pace and rate-limit clocks
  in_flight = NS .. ':in-flight', -- hash: calls in flight by model
  batch = NS .. ':batch:',        -- hash: settings and counters
  backlog = NS .. ':backlog:',    -- zset: what a batch, or a tenant on one queue, has ready to run
  tenant = NS .. ':tenant:',      -- hash: budget and counters
  turns = NS .. ':turns:',        -- zset: the tenants with a backlog on one queue, the next first
  last = NS .. ':last:',          -- hash: each tenant's last session in a line; as 'LINE TENANT', a zset of all
  outcomes = NS .. ':outcomes:',  -- hash: what a batch's or a job's attempts cost, and how many passed
  call = NS .. ':call:',          -- hash: a call that is deferred to a provider's batch
  away = NS .. ':away:',          -- set: a session's deferred calls that have yet to be settled
  outbox = NS .. ':outbox:',      -- zset: one owner's deferred calls that have yet to be sent
  sent = NS .. ':sent:',          -- list: the calls in one provider batch
  dispatch = NS .. ':dispatch:',  -- hash: one owner's provider batches, and whose turn it is
  dispatches = NS .. ':dispatches', -- zset: when each owner must next be polled
  batches = NS .. ':batches',     -- zset: every batch, by creation time
  schedules = NS .. ':schedules', -- hash: definitions
  ticks = NS .. ':ticks',         -- hash: each schedule's next tick and last run; and as 'NAME runs', more
  job_specs = NS .. ':recipes',   -- hash: each job's version, policy and models; and as 'JOB shape', its draft schema
  described = NS .. ':described', -- hash: each live worker's own job specs
  posts = NS .. ':posts',         -- hash: each job's post steps: 0 for none, 1 if they hear only of results, else 2
  workers = NS .. ':workers',     -- hash: what each worker says of itself
  alive = NS .. ':alive',         -- zset: when each worker's heartbeat expires
  fenced = NS .. ':fenced:',      -- list: leases that were taken from one worker
  signed_out = NS .. ':signed-out:', -- string: a sign-in to the console that was ended early
  stats = NS .. ':stats',         -- hash: running totals
  database = NS .. ':database',   -- hash: which database is this namespace's, and the latest revision
  unsaved = NS .. ':unsaved',     -- zset: the keys that the database has yet to get, by revision
  remarked = NS .. ':remarked',   -- hash: the latest revision of each of those that has changed again
  history = NS .. ':history',     -- stream: the entries that it has yet to get
  saving = NS .. ':saving',       -- string: a worker is handing over, so the others need not
  departures = NS .. ':departures', -- string: when a session last left Redis, for each hash of an id
}

local FINAL = {
  passed = true, exhausted = true, failed = true, rejected = true, cancelled = true, expired = true,
}
-- kombu's suffix for its lowest priority. Batch rows use it, so single sessions overtake them.
local BULK = '\006\0229'
-- As PRIVATE_QUEUE in core/fleet.py.
local PRIVATE = 'redraft-run-'
-- As PIPELINE_JOB there.
local PIPELINE = 'redraft.pipeline'
-- Two numbers share one score as `high * WORD + low`.
local WORD = 4294967296

-- A due entry is a session's id, or 'b:', 'l:' or 't:' and a batch, a line or a schedule.
local function due_by(entry, time) call('ZADD', key.due, 'LT', time, entry) end

-- A Redis that is new, emptied or of an earlier release serves only the process that fills it.
if FILLER ~= 'any' then
  local known = hashes.read(key.database, { 'ready', 'filler', 'revision', 'problem' })
  if FILLER == '' and not known.ready then return redis.error_reply('UNCLAIMED it has yet to be filled') end
  if FILLER ~= '' and FILLER ~= known.filler then return redis.error_reply('Another process is filling Redis') end
end
