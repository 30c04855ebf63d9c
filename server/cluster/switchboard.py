"""The front's questions to its replicas, outside Ray Serve.

Any call through Serve, even a broadcast, takes a request's place in a replica, so a full one would seem dead.
Here each replica asks a small actor for the next question instead.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

ANSWER_SECONDS = 3.0  # a replica that takes longer is asked nothing more until it has answered


@dataclass
class _Line:
    questions: asyncio.Queue[tuple[str, asyncio.Future[Any]]] = field(default_factory=asyncio.Queue)
    answer: asyncio.Future[Any] | None = None
    due: float = math.inf  # of its next answer


class Switchboard:
    """A Ray actor. A question is the name of a replica's method."""

    def __init__(self) -> None:
        self._lines: defaultdict[str, _Line] = defaultdict(_Line)

    async def next_question(self, replica: str, last_answer: Any) -> str:
        line = self._lines[replica]
        if line.answer:
            line.answer.set_result(last_answer)
        line.answer, line.due = None, math.inf
        question, line.answer = await line.questions.get()
        line.due = time.monotonic() + ANSWER_SECONDS
        return question

    async def ask_all(self, question: str) -> dict[str, Any]:
        """The answers of the replicas that are alive."""
        if answers := self._put(question):
            await asyncio.wait(answers.values(), timeout=ANSWER_SECONDS)
        return {replica: answer.result() for replica, answer in answers.items() if answer.done()}

    async def ask_any(self, question: str) -> bool:
        """Ends at the first yes, so that a replica which has just died delays nothing."""
        with contextlib.suppress(TimeoutError):
            for answer in asyncio.as_completed(self._put(question).values(), timeout=ANSWER_SECONDS):
                if await answer:
                    return True
        return False

    def _put(self, question: str) -> dict[str, asyncio.Future[Any]]:
        answers: dict[str, asyncio.Future[Any]] = {}
        now = time.monotonic()
        for replica, line in self._lines.items():
            if now < line.due:
                line.due = min(line.due, now + ANSWER_SECONDS)
                answers[replica] = asyncio.Future()
                line.questions.put_nowait((question, answers[replica]))
        return answers


async def attend(switchboard: Any, name: str, replica: object) -> None:
    """A replica's side, with a handle of the actor."""
    answer = None
    while True:
        answer = getattr(replica, await switchboard.next_question.remote(name, answer))()
