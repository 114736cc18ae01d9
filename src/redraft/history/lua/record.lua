-- Adds an operator's action to the history.
-- Arguments: #fields, and whichever it concerns of id, job, key, batch and tenant
local unsaved = require 'lib/unsaved'

local subject = { id = args.id or '', job = args.job or '', key = args.key, batch = args.batch, tenant = args.tenant }
unsaved.log(subject, 'action', args.fields)
