"""A seeded simulation of a cluster. `cluster/routing` is real; clock, links and replicas stand in."""
