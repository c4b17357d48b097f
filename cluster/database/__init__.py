"""What a server keeps beyond its own end: configs, revisions, adapters and weight versions."""
