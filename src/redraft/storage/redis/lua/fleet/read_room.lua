-- Reads how many more rows fit in Redis's memory.
-- Arguments: high_water
-- Replies: { rows, the bytes of each }, or nil if Redis does not answer INFO
local memory = require 'lib/memory'

return memory.rows_that_fit()
