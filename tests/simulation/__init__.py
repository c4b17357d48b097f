"""A seeded simulation of a cluster. `cluster/routing` is the real code; clock, links and replicas stand in."""
