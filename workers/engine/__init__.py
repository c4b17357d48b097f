"""All that touches vLLM. Its internal interfaces change in every release, so an upgrade starts here."""


def platform_plugin() -> str:
    """The entry point by which vLLM finds our platform."""
    return "podline.workers.engine.platform.PodlinePlatform"
