"""What a server is started with. The command, or Ray Serve, hands it to each controller."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from podline.cluster.config.pools import Pools
from podline.cluster.config.revision import Recipe, digest
from podline.cluster.config.serve import ServeConfig
from podline.cluster.config.tenants import as_written
from podline.runner.errors import SetupError
from podline.workers.host.caches import cache_key


@dataclass(frozen=True)
class Launch:
    config: ServeConfig
    recipes: Sequence[Recipe] | None  # None leaves it to the head to find the files.
    is_commands: bool = False  # A command watches over the server, and says when it ends in order.
    folder: str = field(default_factory=os.getcwd)
    # A controller that is started again has the same one, and so doesn't undo what was applied since.
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    cache_key: str = field(default_factory=cache_key, repr=False)  # All hosts then share compiled programs.

    @classmethod
    def of(cls, config: ServeConfig, models: Sequence[Pools], is_commands: bool = False) -> Self:
        if config.address and any(each.lora_modules for each in config.each_model):
            return cls(config, None, is_commands)  # An adapter's folder may be only on the cluster.
        return cls(config, list(map(Recipe.of, config.each_model, models)), is_commands)

    @property
    def is_one_host(self) -> bool:
        """No other host will ever join."""
        return self.is_commands and self.config.address is None

    def digest_with(self, recipes: Sequence[Recipe]) -> str:
        """The same for the same command. A branch of the Hub may move, but a folder's files count."""
        sources = [source for each in recipes for source in each.files[:3] if source and not source.is_on_hub]
        own_files = (
            [source.identity for source in sources],
            [a.digest for each in recipes for a in each.adapters],
        )
        templates = [each.settings.get("chat_template") for each in recipes]
        settings = [each.settings for each in self.config.each_model]
        return digest(settings, own_files, templates, *map(as_written, self.config.tenants))


def pools_of(config: ServeConfig) -> list[Pools]:
    """Of each model."""
    found = []
    for each in config.each_model:
        try:
            found.append(Pools.of(each))
        except SetupError as error:
            raise SetupError(f"{each.names[0]}: {error}") if config.models else error from None
    return found
