-- An outbox holds the calls that wait to go into a provider's batch. Its owner is a batch, or for
-- single sessions a queue. One worker at a time polls an owner's outbox and provider batches.
local unsaved = require 'lib/unsaved'

local FIRST_LOOK = 500

local function owner_of(s) return s.batch or 'queue:' .. s.queue end

-- Has the owner polled by this time. `asked` carries that past a turn that is under way.
local function due(owner, time)
  local name = key.dispatch .. owner
  local asked = hashes.read(name, { 'asked' }).asked
  if asked and tonumber(asked) <= time then return end
  hashes.set(name, 'asked', time)
  call('ZADD', key.dispatches, 'LT', time, owner)
end

-- `entry` is the call's id, its input tokens and its model.
local function add(owner, queue, entry)
  call('ZADD', key.outbox .. owner, NOW, entry)
  hashes.set(key.dispatch .. owner, 'queue', queue)
  hashes.set(key.dispatch .. owner, 'orphan', 0)
  unsaved.mark(key.dispatch .. owner)
  due(owner, NOW + FIRST_LOOK)
end

-- Something has changed for the owner's calls, if it has any: some may be unwanted, or a fault mended.
local function nudge(owner, why)
  if not call('ZSCORE', key.dispatches, owner) then return end
  hashes.set(key.dispatch .. owner, why, 1)
  -- A private queue has only this one session, so nobody may serve it again.
  if why == 'left' and string.find(owner, 'queue:' .. PRIVATE, 1, true) then
    hashes.set(key.dispatch .. owner, 'orphan', 1)
  end
  due(owner, NOW)
end

local function is_ours() return call('HGET', key.dispatch .. args.owner, 'token') == args.token end

return { owner_of = owner_of, add = add, nudge = nudge, is_ours = is_ours }
