"""The first stage's part: decides which tokens a step runs, and at which positions."""

import jax
import jax.numpy as jnp

from podline.runner.batching.batch import Batch
from podline.runner.tensors import Extents, Frontier


def resolve(batch: Batch, frontier: Frontier) -> tuple[jax.Array, Extents]:
    """Prompt rows come from the plan, and decode rows from the Frontier.

    Room that was made for drafts that don't exist is closed up, so that it costs nothing.
    """
    continues = batch.continues > 0
    windows = frontier.tokens[batch.slots]
    offered = jnp.cumprod(windows[:, 1:] >= 0, axis=1).sum(axis=1, dtype=jnp.int32)
    drafts = jnp.where(continues, jnp.minimum(batch.drafts, offered), 0)
    starts = jnp.where(continues, frontier.positions[batch.slots], batch.starts)
    counts = batch.counts + drafts
    extents = Extents(
        counts, starts + counts, drafts, jnp.where(continues, frontier.accepted[batch.slots], 0)
    )

    rows, offsets = extents.locate(len(batch.tokens))
    planned = batch.tokens.at[(jnp.cumsum(batch.counts) - batch.counts)[rows] + offsets].get(mode="clip")
    continued = windows.at[rows, offsets].get(mode="clip")
    return jnp.where(continues[rows], continued, planned), extents
