"""From a checkpoint's files to arrays on the devices."""
