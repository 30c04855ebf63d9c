"""Requests on their way to the scheduler: checked, and held back while their grammars compile."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

from pagemill.engine.guide import Guide, Guides
from pagemill.engine.job import Job, make_jobs
from pagemill.engine.messages import MAX_TOP_LOGPROBS, EngineInfo, Output, Request


class Arrivals:
    def __init__(self, folder: str, info: EngineInfo) -> None:
        self._info, self._guides = info, Guides(folder, info.vocab_size)
        self._held: list[tuple[list[Job], Future[list[Guide]] | None]] = []
        self._refused: list[Output] = []

    def __bool__(self) -> bool:
        return bool(self._held or self._refused)

    def add(self, request: Request) -> list[Job]:
        """Its jobs, which `take` gives once they can run."""
        if fault := self._fault(request):
            self._refused += [Output(request.id + choice, [], "error", error=fault) for choice in range(request.n)]
            return []
        jobs = make_jobs(request, self._info.max_model_len)
        self._held.append((jobs, self._guides.build(request)))
        return jobs

    def take(self) -> tuple[list[list[Job]], list[Output]]:
        """The choices of each request that is ready, less those aborted meanwhile, and the ends of refused ones."""
        held, refused, ready = self._held, self._refused, []
        self._held, self._refused = [], []
        for jobs, guides in held:
            if guides is not None and not guides.done():
                self._held.append((jobs, guides))
            elif guides is not None and (error := guides.exception()):
                refused += [Output(job.id, [], "error", error=str(error)) for job in jobs if not job.finish]
            else:
                for job, guide in zip(jobs, guides.result() if guides else []):
                    job.guide, job.takes_drafts, job.plain = guide, False, False
                ready.append([job for job in jobs if not job.finish])
        return [jobs for jobs in ready if jobs], refused

    def wait(self, seconds: float) -> None:
        """With nothing else to do, leave the processor to the grammars."""
        wait([guides for _, guides in self._held if guides], seconds, FIRST_COMPLETED)

    def _fault(self, request: Request) -> str | None:
        """The server has checked all this. A slip there must not become a fault on the device, which ends everyone."""
        prompt, room = request.prompt, self._info.max_model_len - (request.max_tokens > 0)
        if not 0 < len(prompt) <= room:
            return f"The prompt has {len(prompt)} tokens, and must have 1 to {room}."
        closing = request.thought.closing if request.thought else []
        for tokens in (prompt, request.sampling.logit_bias, closing):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._info.vocab_size:
                return f"A token id is outside the vocabulary of {self._info.vocab_size}."
        if not all(0 <= (top or 0) <= MAX_TOP_LOGPROBS for top in (request.logprobs, request.prompt_logprobs)):
            return f"At most {MAX_TOP_LOGPROBS} logprobs are given for a token."
        return "max_tokens is negative." if request.max_tokens < 0 else None
