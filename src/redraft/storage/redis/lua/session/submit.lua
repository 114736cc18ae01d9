-- Creates a session, unless the same one exists.
-- Arguments: id, job, queue, request, input, fingerprint, key, tenant, trace, delay, supplied,
--   restart, rerun, urgent, is_new (its id is random), replayed, job_file, renamed_from,
--   internal (what starts the names of jobs that no message lists), and an Update
-- Replies: created, existing, failed (it exists, and has failed or expired),
--   other_input, other_job, other_tenant, other_file:NAME, open, full, or as from resting.find
local lifecycle = require 'lib/lifecycle'
local memory = require 'lib/memory'
local places = require 'lib/places'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

memory.look()
local old, look_up
if args.replayed or not args.is_new then old, look_up = resting.find(args.id) end
if look_up then return look_up end
if old and old.kept_until and tonumber(old.kept_until) <= NOW then
  lifecycle.purge(old)
  old = nil
end
if old then
  if old.request == args.request then return 'created' end
  if old.tenant ~= (args.tenant or false) then return 'other_tenant' end
  -- All job files share the keys of `generate`, so one must not restart another's session.
  local file = args.job_file and call('HGET', key.session .. old.id, 'job_file')
  if file and file ~= args.job_file and file ~= args.renamed_from then return 'other_file:' .. file end
  local same = old.fingerprint == args.fingerprint and old.job == args.job
  local over = FINAL[old.status] and (args.rerun or old.reason == 'stale')
  if old.batch and same and args.rerun and not over then return 'open' end
  if old.batch then return same and not over and 'existing' or 'other_job' end
  if not over and not (old.damaged and args.rerun) then
    if same then
      if args.urgent and not old.urgent and not FINAL[old.status] then
        sessions.set(old, 'urgent', args.urgent)
        if old.place == 'backlog' or old.place == 'queue' then places.make_ready(old) end
        sessions.save(old, false)
      end
      if old.status == 'paused' and old.reason == 'max_steps' then
        places.make_ready(old)
        sessions.save(old)
      elseif args.rerun and not args.supplied and (old.attempts or old.status == 'paused') then
        -- One that has only just begun is as fresh as a rerun, and a draft that is handed in goes on.
        return 'open'
      end
      return (old.status == 'failed' or old.status == 'expired') and 'failed' or 'existing'
    end
    local is_open = old.job == args.job and not FINAL[old.status]
    local is_unfit = is_open and call('HGET', key.session .. old.id, 'fits') == 'no'
    if not (args.restart or is_unfit) then return old.job == args.job and 'other_input' or 'other_job' end
  end
end
if memory.is_short(#args.input > 4096) then return 'full' end

if old then
  local was = try('HMGET', key.session .. old.id, 'input', 'best')
  unsaved.log(old, 'replaced', { 'input', was[1], 'text', was[2], 'status', old.status, 'reason', old.reason })
end
local s = lifecycle.create(args.id, old)
for _, field in ipairs({ 'request', 'input', 'fingerprint', 'key', 'urgent' }) do
  sessions.set(s, field, args[field])
end
sessions.update(s)
if args.delay then
  places.sleep(s, tonumber(args.delay), 'caller')
else
  places.make_ready(s)
end
if call('HEXISTS', key.posts, s.job) == 0 then
  sessions.count('undescribed:' .. s.job) -- so that a search knows the job's name
  local known = {}
  for _, job in ipairs(call('HKEYS', key.posts)) do
    if string.sub(job, 1, #args.internal) ~= args.internal then known[#known + 1] = job end
  end
  if #known > 0 then
    table.sort(known)
    places.set_status(s, 'waiting', 'unknown_job')
    sessions.set(s, 'error',
      "No worker knows the job '" .. s.job .. "'. Workers know: " .. table.concat(known, ', ') .. '.')
  end
end
sessions.save(s)
return 'created'
