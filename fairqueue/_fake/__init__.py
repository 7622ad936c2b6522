"""What stands in for Redis, the result server and the worker in `fairqueue.testing`."""
