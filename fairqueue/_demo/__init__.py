"""`fairqueue demo`: one noisy-neighbour load, on stock Celery and on fairqueue."""
