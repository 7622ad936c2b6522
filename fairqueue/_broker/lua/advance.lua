-- Moves a batch on, after an optional change to it.
-- Arguments: the batch's id, and one of
--   'step'
--   'cancel'
--   'settle', position, result   an item's status and value, unless it has one
--   'sent'                       the run's `then` has been enqueued
-- Returns 1 if there is more to let in, else 0.
--@include batches

write_even_if_full()
local id, change = take(), take()
local batch = load_batch(id)
if not batch then
  forget_batch(id)
  return 0
elseif change == 'cancel' then
  batch.state.cancelled = true
elseif change == 'settle' then
  settle(batch, take(), take())
elseif change == 'sent' then
  call('DEL', batch.key .. ':then')
end
local unfinished = save_batches()
save_all()
return unfinished and 1 or 0
