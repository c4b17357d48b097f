"""From the scheduler's plan for a step to padded arrays on the devices."""
