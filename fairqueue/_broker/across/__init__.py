"""A worker's calls on a Cluster: it chooses among the shards, and fetches resources from theirs."""
