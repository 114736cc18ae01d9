-- Stores a model's new pace, unless another worker has changed it since it was read.
-- Arguments: model, was (the pace as read), #fields (an empty value deletes one), opens_at
-- Replies: ok, changed
local pacing = require 'lib/pacing'

local rate, line = key.rate .. args.model, 'rate:' .. args.model
if (call('HGET', rate, 'pace') or '') ~= args.was then return 'changed' end
for i = 1, #args.fields, 2 do
  local field, value = args.fields[i], args.fields[i + 1]
  if value == '' then call('HDEL', rate, field) else call('HSET', rate, field, value) end
end
if call('PTTL', rate) < pacing.MEMORY then call('PEXPIRE', rate, pacing.MEMORY) end

-- The lines may move sooner or faster now.
if args.opens_at and call('EXISTS', key.line .. line) == 1 then
  call('HSET', key.pace, line, pacing.OPEN_PACE)
  due_by('l:' .. line, math.max(NOW, tonumber(args.opens_at)))
end
if call('EXISTS', key.line .. 'slot:' .. args.model) == 1 then due_by('l:slot:' .. args.model, NOW) end
return 'ok'
