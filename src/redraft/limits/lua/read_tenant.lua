-- Reads a tenant.
-- Arguments: name
-- Replies: its fields
local tenants = require 'lib/tenants'

tenants.renew(args.name)
return call('HGETALL', key.tenant .. args.name)
