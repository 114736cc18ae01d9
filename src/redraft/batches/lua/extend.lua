-- Extends the turn of whoever is applying a submit.
-- Arguments: those of lib/rows.lua, lease
local rows = require 'lib/rows'

if rows.is_pending() then call('HSET', key.batch .. args.batch, 'applying_until', whole(NOW + args.lease)) end
