-- Counts a part of a batch's rows or, after the last, makes the counts its counters.
-- Arguments: id; to go on: after, mark and #counts, all from the last reply
-- Replies: { after, mark, counts }, done, or moved (rows have changed meanwhile)
local batches = require 'lib/batches'
local places = require 'lib/places'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local batch, rows = key.batch .. args.id, key.rows .. args.id
local names = { 'queued', 'running', 'waiting', 'paused', unpack(sessions.COUNTERS) }
for status in pairs(FINAL) do names[#names + 1] = status end
table.sort(names)

local function marked()
  local values = call('HMGET', batch, 'epoch', 'moves', unpack(names))
  for i = 1, #values do values[i] = values[i] or '' end
  return table.concat(values, ' ')
end

if call('EXISTS', batch) == 0 then return 'done' end
if args.mark and args.mark ~= marked() then return 'moved' end
local counts = {}
for i, name in ipairs(names) do counts[name] = number(args.counts and args.counts[i]) end

local after = args.after and '(' .. args.after or '-inf'
local found = call('ZRANGEBYSCORE', rows, after, '+inf', 'WITHSCORES', 'LIMIT', 0, batches.SWEEP_ROWS)
for i = 1, #found, 2 do
  local s = sessions.load(found[i])
  if s then
    if s.damaged and not FINAL[s.status] then
      verdicts.fail_as_corrupt(s)
    elseif s.place == 'backlog' and not call('ZSCORE', key.backlog .. args.id, s.id) then
      places.make_ready(s)
    end
    if next(s.changed) then sessions.save(s, false) end
    local counted = sessions.batch_counters(s)
    for _, name in ipairs(names) do
      if counted[name] or counted.status == name then counts[name] = counts[name] + 1 end
    end
  else
    call('ZREM', rows, found[i])
  end
end

if #found < 2 * batches.SWEEP_ROWS then
  for _, name in ipairs(names) do hashes.set(batch, name, counts[name]) end
  due_by('b:' .. args.id, NOW)
  return 'done'
end
local so_far = {}
for i, name in ipairs(names) do so_far[i] = counts[name] end
return { found[#found], marked(), so_far }
