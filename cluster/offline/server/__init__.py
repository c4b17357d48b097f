"""The private server behind `LLM` and `podline run-batch`, which runs in a process of its own.

That process is the controller, and the ingresses are plain actors and not a Serve application. So they open
no HTTP port, leave a cluster's Serve alone, and end with the process that owns them.
"""
