-- A delivery is one round of a session's post steps. It tells of a result, a pause for review or an undo.
local places = require 'lib/places'
local sessions = require 'lib/sessions'

-- No worker can run the post steps of a session that has ended for such a reason.
local UNRUNNABLE = { unknown_job = true, corrupt = true }

-- As the key `posts`, or false if no worker has described the job. `known` is what a run says.
local function posts_of(s, known)
  local is_candidate = s.stage and string.sub(s.stage, 1, 1) == '#' -- a comparison publishes nothing
  if is_candidate or UNRUNNABLE[s.reason] then return '0' end
  return known or call('HGET', key.posts, s.job)
end

local function is_owed(s) return s.delivery and s.delivery ~= 'delivered' end

-- Has the steps run now that have yet to succeed, as if none had failed.
local function resume(s)
  sessions.set_all(s, { 'wrapping', 'yes', 'delivery', 'pending', 'post_failures', '', 'kept_until', '' })
  if s.tenant and not s.batch then places.make_ready(s) else places.enqueue(s, true) end
end

-- Starts one, in place of any that is still owed. `events` are words of PostEvent (core/post_steps.py).
local function start(s, events)
  sessions.set(s, 'deliveries', number(call('HGET', key.session .. s.id, 'deliveries')) + 1)
  sessions.set(s, 'post_events', events ~= 'result' and events)
  sessions.set(s, 'posted', false)
  resume(s)
end

-- For a session that has just paused. A job hears of that only if it has asked to.
local function tell_of_pause(s)
  local events = (s.reason == 'review' and 'review ' or '') .. (args.is_undo and 'undo' or '')
  if events ~= '' and posts_of(s, args.posts) == '2' then return start(s, events) end
  sessions.set(s, 'delivery', false)
end

return { posts_of = posts_of, is_owed = is_owed, resume = resume, start = start, tell_of_pause = tell_of_pause }
