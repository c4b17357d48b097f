"""When images are encoded. Where that is slow they are spread out, so that other requests go on between."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from podline.runner.vision.config import Idefics3Vision, VisionConfig
from podline.workers.engine.hooks import require, wrap

# On a CPU, one tile takes as long as hundreds of decode steps.
STEPS_BETWEEN_TILES = 64


def encode_only_what_is_read(scheduler: Scheduler, whole: bool) -> None:
    """vLLM would encode a token ahead for a draft model, and could then be stuck between two images."""
    require(hasattr(scheduler, "num_prefill_lookahead"), "Scheduler.num_prefill_lookahead")
    scheduler.num_prefill_lookahead = 0  # Ours reads no image's embeddings.
    # Set any earlier, it would also stop prompts from being spread over the stages.
    scheduler.scheduler_config.disable_chunked_mm_input = whole


def pace_images(scheduler: Scheduler, vision: VisionConfig) -> None:
    """A stage encodes only what a step reads, so a request's step ends after one tile, or one whole image."""
    tile = vision.tile_side**2 // vision.patches_per_token if isinstance(vision, Idefics3Vision) else None
    next_turn = 0

    @wrap(scheduler, "_try_schedule_encoder_inputs")
    def schedule(
        try_all: Callable[..., Any], request: Request, start: int, tokens: int, *more: Any, **options: Any
    ) -> Any:
        nonlocal next_turn
        spans = (feature.mm_position for feature in request.mm_features)
        span = next((each for each in spans if each.offset + each.length > start), None)
        if span and span.offset < start + tokens:
            first = max(span.offset, start)
            is_new_work = tile is not None or first == span.offset
            others_decode = any(
                not each.is_prefill_chunk for each in scheduler.running if each is not request
            )
            # A waiting request that got no tokens would hold up those behind it.
            must_wait = request.status == RequestStatus.RUNNING and scheduler.current_step < next_turn
            if is_new_work and others_decode and must_wait:
                tokens = first - start
            else:
                tokens = min(tokens, (first + tile if tile else span.offset + span.length) - start)
                result = try_all(request, start, tokens, *more, **options)
                if is_new_work and start + result[1] > first:
                    next_turn = scheduler.current_step + STEPS_BETWEEN_TILES
                return result
        return try_all(request, start, tokens, *more, **options)
