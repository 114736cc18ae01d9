-- Takes messages from a queue as a worker does: single sessions first, then batch rows.
-- Arguments: #queues (every queue, if none), limit
-- Replies: the messages
local turns = require 'lib/turns'

local queues, messages = args.queues, {}
if not queues then
  queues = {}
  for lane in pairs(read_hash(key.lanes)) do queues[#queues + 1] = string.match(lane, '^[%w_.-]+') end
end
for _, suffix in ipairs({ '', BULK }) do
  for _, queue in ipairs(queues) do
    local room = args.limit - #messages
    if suffix == '' then turns.fill(queue, room) end
    for _, message in ipairs(room > 0 and call('RPOP', key.broker .. queue .. suffix, room) or {}) do
      messages[#messages + 1] = message
    end
  end
end
return messages
