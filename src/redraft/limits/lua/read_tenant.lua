-- Reads a tenant.
-- Arguments: name
-- Replies: { its fields, how many sessions it has }
local tenants = require 'lib/tenants'

tenants.renew(args.name)
return { call('HGETALL', key.tenant .. args.name), call('ZCARD', key.members .. args.name) }
