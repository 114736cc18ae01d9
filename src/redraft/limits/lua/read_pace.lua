-- Reads what is known of one model.
-- Arguments: model
-- Replies: { now, the model's fields, calls in flight, sessions in line }

local waiting = call('ZCARD', key.line .. 'rate:' .. args.model) + call('ZCARD', key.line .. 'slot:' .. args.model)
local in_flight = number(call('HGET', key.in_flight, args.model))
return { NOW, call('HGETALL', key.rate .. args.model), in_flight, waiting }
