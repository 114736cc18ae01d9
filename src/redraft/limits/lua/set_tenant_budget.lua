-- Replaces a tenant's budget or, with no cap, removes it. Its count goes on unless the period changes.
-- Arguments: name, max_tokens, max_cost, period (day, month or a time; by default as it was, or month)
local tenants = require 'lib/tenants'
local unsaved = require 'lib/unsaved'

local record = tenants.open(args.name)
local old = call('HGET', record, 'period')
local period = (args.max_tokens or args.max_cost) and (args.period or old or 'month')
call('HDEL', record, 'max_tokens', 'max_cost')
if period ~= old then call('HDEL', record, 'period', 'renews') end
for field, value in pairs({ max_tokens = args.max_tokens, max_cost = args.max_cost, period = period }) do
  call('HSET', record, field, value)
end
tenants.end_epoch(args.name)
tenants.renew(args.name)
unsaved.mark(record)
