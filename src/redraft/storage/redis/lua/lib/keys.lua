-- Every key. Those that end in ':' take an id or a name.
local key = {
  session = NS .. ':session:',    -- hash: the record; after the wipe, the result
  attempts = NS .. ':attempts:',  -- list: one JSON record for each attempt
  drafts = NS .. ':drafts:',      -- list: the latest attempts' drafts
  packed = NS .. ':packed:',      -- string: most of a finished row, as lib/packing.lua writes it
  words = NS .. ':words:',        -- list: the words that a batch's packed rows share
  journal = NS .. ':journal:',    -- hash: checkpoints
  holds = NS .. ':holds:',        -- hash: budget reserved for calls in flight
  events = NS .. ':events:',      -- list: the capped event log
  channel = NS .. ':changed:',    -- pub/sub: wakes a session's readers
  due = NS .. ':due',             -- zset: everything that must happen at a time
  failing = NS .. ':failing',     -- hash: the due entries that the due index cannot carry out, and why
  index = NS .. ':index:',        -- zset for 'open', 'paused' and each final status, by order
  expiry = NS .. ':expiry',       -- zset: when each result leaves its index
  inbox = NS .. ':inbox',         -- zsets: sessions that wait for a person, worst score first
  broker = NS .. ':celery:',      -- list: Celery's messages for one lane of a queue
  lanes = NS .. ':lanes',         -- hash: how many messages each lane has been given
  tickets = NS .. ':tickets:',    -- zset: each queued session's position in its lane
  line = NS .. ':line:',          -- zset: sessions that wait for one shared resource
  pace = NS .. ':pace',           -- hash: the time between two wake-ups of each line
  rate = NS .. ':rate:',          -- hash: one model's pace and rate-limit clocks
  in_flight = NS .. ':in-flight', -- hash: calls in flight by model
  batch = NS .. ':batch:',        -- hash: settings and counters
  rows = NS .. ':rows:',          -- zset: a batch's sessions in input order
  retired = NS .. ':retired:',    -- set: rows that are no longer in the batch's input
  leaving = NS .. ':leaving',     -- zset: when each retired row, as 'BATCH ID', is deleted
  former = NS .. ':former:',      -- zset: where a batch's rows stood before the latest submits
  backlog = NS .. ':backlog:',    -- zset: what a batch, or a tenant on one queue, has ready to run
  tenant = NS .. ':tenant:',      -- hash: budget and counters
  members = NS .. ':members:',    -- zset: a tenant's sessions, by order
  tenant_of = NS .. ':tenant-of', -- hash: each listed session's tenant, for when its result has expired
  turns = NS .. ':turns:',        -- zset: the tenants with a backlog on one queue, the next first
  last = NS .. ':last:',          -- hash: each tenant's last session in a line; as 'LINE TENANT', a zset of all
  outcomes = NS .. ':outcomes:',  -- hash: what a batch's or a job's attempts cost, and how many passed
  call = NS .. ':call:',          -- hash: a call that is deferred to a provider's batch
  outbox = NS .. ':outbox:',      -- zset: one owner's deferred calls that have yet to be sent
  sent = NS .. ':sent:',          -- list: the calls in one provider batch
  dispatch = NS .. ':dispatch:',  -- hash: one owner's provider batches, and whose turn it is
  dispatches = NS .. ':dispatches', -- zset: when each owner must next be tended
  batches = NS .. ':batches',     -- zset: every batch, by creation time
  schedules = NS .. ':schedules', -- hash: definitions
  ticks = NS .. ':ticks',         -- hash: each schedule's next tick and last run; and as 'NAME runs', more
  recipes = NS .. ':recipes',     -- hash: each job's version, policy and models; and as 'JOB shape', its type
  described = NS .. ':described', -- hash: each live worker's own job specs
  posts = NS .. ':posts',         -- hash: whether each job has post steps
  workers = NS .. ':workers',     -- hash: what each worker says of itself
  alive = NS .. ':alive',         -- zset: when each worker's word runs out
  fenced = NS .. ':fenced:',      -- list: leases that were taken from one worker
  signed_out = NS .. ':signed-out:', -- string: a sign-in to the console that was ended early
  stats = NS .. ':stats',         -- hash: running totals
}

local FINAL = {
  passed = true, exhausted = true, failed = true, rejected = true, cancelled = true, expired = true,
}
-- kombu's suffix for its lowest priority. Batch rows use it, so single sessions overtake them.
local BULK = '\006\0229'
-- As PRIVATE_QUEUE in core/fleet.py.
local PRIVATE = 'redraft-run-'
-- Two numbers share one score as `high * WORD + low`.
local WORD = 4294967296
-- How long a finished session's event log is kept as a key of its own.
local EVENT_LOG_TTL = 3600000

-- A due entry is a session's id, or 'b:', 'l:' or 't:' and a batch, a line or a schedule.
local function due_by(entry, time) call('ZADD', key.due, 'LT', time, entry) end
