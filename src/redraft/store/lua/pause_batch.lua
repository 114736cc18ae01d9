-- Pauses a batch. Calls in flight finish, and no other starts.
-- Arguments: id
--#include finish

pause_batch(args.id, 'caller')
