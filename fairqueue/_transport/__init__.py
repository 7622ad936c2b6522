"""The kombu adapter: the channel, the stored form of a message, and the way to Redis."""
