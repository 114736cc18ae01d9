-- Remembers the due entries that cannot move on. One damaged entry must neither hold up the others
-- nor drop out of the index, nor go unnoticed.
local sessions = require 'lib/sessions'

local RETRY, MEMORY = 5000, 60000

-- Gives whether the error is news. An entry that keeps failing in the same way is logged once.
local function note(entry, message)
  due_by(entry, NOW + RETRY)
  sessions.count('pump_errors')
  local is_news = call('HGET', key.failing, entry) ~= message
  if is_news then call('HSET', key.failing, entry, message) end
  call('PEXPIRE', key.failing, MEMORY)
  return is_news
end

local function forget(entry) call('HDEL', key.failing, entry) end

return { note = note, forget = forget }
