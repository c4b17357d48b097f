"""Keeps every stage of a pipeline busy, by spreading the running requests evenly over the steps in flight."""

from vllm.v1.core.sched.output import SchedulerOutput

from podline.workers.engine.core.runs import RunScheduler
from podline.workers.engine.hooks import hook


class EvenScheduler(RunScheduler):
    """With n stages, vLLM runs a request in every n-th step, counting from the one that ended its prompt.

    Requests that arrive together would so stay in one step, and use only one stage at a time.
    """

    @hook(RunScheduler)
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        super()._update_after_schedule(scheduler_output)
        if self.decode_stagger > 1:
            turn = self.current_step + self.decode_stagger
            together = [request for request in self.running if request.next_decode_eligible_step == turn]
            for request in together[-(-len(self.running) // self.decode_stagger) :]:
                request.next_decode_eligible_step += 1
