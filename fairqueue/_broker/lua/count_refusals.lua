-- Counts refusals that a producer made on its own. Arguments: any number of: queue, tenant,
-- reason, how many.
--@include queues

write_even_if_full()
for name in take do
  count_refusals(load_queue(name), take(), take(), take_number())
end
for _, q in pairs(open_queues) do
  save_queue(q)
end
