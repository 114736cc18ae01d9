-- Reads what is known of one model, and of the batch of a row whose call to it has failed.
-- Arguments: model, id (of a session)
-- Replies: { now, the model's fields, calls in flight, sessions in line, the row's neighbours }

local waiting = call('ZCARD', key.line .. 'rate:' .. args.model) + call('ZCARD', key.line .. 'slot:' .. args.model)
local row = args.id and call('HMGET', key.session .. args.id, 'batch', 'stumbles', 'failed_before') or {}
local neighbours = {}
if row[1] then
  local b = call('HMGET', key.batch .. row[1], 'good', 'passed', 'exhausted', 'paused', 'stumbled')
  neighbours = {
    math.max(number(b[1]), number(b[2]) + number(b[3]) + number(b[4])),
    math.max(0, number(b[5]) - (row[2] and 1 or 0)),
    row[3] and 1 or 0,
  }
end
local in_flight = number(call('HGET', key.in_flight, args.model))
return { NOW, call('HGETALL', key.rate .. args.model), in_flight, waiting, neighbours }
