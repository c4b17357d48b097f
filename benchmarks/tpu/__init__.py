"""Static figures, from programs that libtpu compiles. Nothing here runs on a TPU."""
