"""What replicas and shards gain and cost. docs/scaling.md has the results."""
