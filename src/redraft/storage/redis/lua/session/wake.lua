-- Has a pipeline's row that is at rest look at its stages again, because one of them has changed.
-- Arguments: id, batch, always (even if no stage has left a note)
-- Replies: nothing, or as from resting.find
local lifecycle = require 'lib/lifecycle'
local places = require 'lib/places'
local resting = require 'lib/resting'
local sessions = require 'lib/sessions'
local unsaved = require 'lib/unsaved'

local batch, note = key.batch .. args.batch, 'woken:' .. args.id
if not args.always and call('HEXISTS', batch, note) == 0 then return end
local s, look_up = resting.find(args.id)
if look_up then return look_up end
local news = call('HGET', batch, note) or '*'
local was_noted = call('HDEL', batch, note)
hashes.add(batch, 'woken', -was_noted)
unsaved.mark(batch)
if not s or s.retired then return end
if not (FINAL[s.status] or s.place == 'parked') then return places.advance(s, news) end
lifecycle.reopen(s)
sessions.set(s, 'error', false)
sessions.set(s, 'version', 'woke' .. NOW)
sessions.set(s, 'awake', '- ' .. news)
places.enqueue(s, true)
sessions.save(s)
