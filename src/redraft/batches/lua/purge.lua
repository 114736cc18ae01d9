-- Deletes a batch and its rows, a few hundred at a call.
-- Arguments: id
-- Replies: done, more
local lifecycle = require 'lib/lifecycle'
local memory = require 'lib/memory'
local retired = require 'lib/retired'
local sessions = require 'lib/sessions'
local verdicts = require 'lib/verdicts'

local batch, rows = key.batch .. args.id, key.rows .. args.id
if call('EXISTS', batch) == 1 then
  verdicts.pause_batch(args.id, 'caller')
  call('HINCRBY', batch, 'epoch', 1)
end
local ids = call('ZRANGE', rows, 0, 499)
if #ids == 0 then ids = call('SRANDMEMBER', key.retired .. args.id, 500) end
for _, id in ipairs(ids) do
  local s = sessions.load(id)
  if s then lifecycle.remove(s) end
  call('ZREM', rows, id)
  retired.unlist(args.id, id)
end
if #ids > 0 then return 'more' end
call('DEL', batch, key.backlog .. args.id, key.former .. args.id, key.outcomes .. args.id, key.words .. args.id)
call('ZREM', key.batches, args.id)
call('ZREM', key.due, 'b:' .. args.id)
if call('EXISTS', key.index .. 'open') == 0 then memory.forget_sizes() end
return 'done'
