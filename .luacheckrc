-- Redis runs Lua 5.1. Every script follows lib/prelude.lua, lib/commands.lua, lib/hashes.lua and
-- lib/keys.lua, which define these names.
std = 'lua51'
max_line_length = 120
read_globals = {
  'redis', 'ARGV',
  'call', 'try', 'hashes', 'args', 'NS', 'NOW', 'RESULT_TTL', 'HIGH_WATER', 'FILLER', 'clock',
  'number', 'whole', 'read_hash', 'weighed', 'has_room', 'renew_room', 'afterwards', 'send', 'send_or_fail', 'is_full', 'cannot_save',
  'key', 'FINAL', 'BULK', 'PRIVATE', 'PIPELINE', 'WORD', 'due_by',
}
-- What those files define is used by the scripts that follow them.
files['**/lib/prelude.lua'] = { ignore = { '211', '231', '241' } }
files['**/lib/commands.lua'] = { ignore = { '211', '231', '241' } }
files['**/lib/hashes.lua'] = { ignore = { '211', '231', '241' } }
files['**/lib/keys.lua'] = { ignore = { '211' } }
