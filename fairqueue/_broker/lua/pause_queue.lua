-- Stops or resumes the starting of a queue's tasks. Arguments: queue; '1' to pause.
--@include queues

write_even_if_full()
local q = load_queue(take())
q.state.paused = take() == '1' or nil
q.wakes = not q.state.paused
save_queue(q)
