-- Reads how well Redis's part of a batch's backlog is stocked.
-- Arguments: id
-- Replies: { how many rows to fetch at once, the bytes that there is room for or nil,
--   the score that a spilled row must be under to be wanted or nil }
local memory = require 'lib/memory'
local places = require 'lib/places'

local rows = math.min(places.window() / 2, 1000)
local last = call('ZRANGE', key.backlog .. args.id, rows - 1, rows - 1, 'WITHSCORES')
return { rows, memory.spare() or false, last[2] or false }
