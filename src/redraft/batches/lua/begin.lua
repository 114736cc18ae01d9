-- Gives a submit its number, which is above that of every earlier one.
local unsaved = require 'lib/unsaved'

return unsaved.next_revision()
