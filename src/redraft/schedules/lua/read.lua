-- Reads every schedule.
-- Replies: { now, definitions by name, "next-tick last-session" by name }
return { NOW, call('HGETALL', key.schedules), call('HGETALL', key.ticks) }
