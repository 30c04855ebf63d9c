"""A control channel from the front end to its replicas, which bypasses Ray Serve's request queue.

Any call through Serve, even a broadcast, counts against a replica's request limit, so a full replica would seem dead.
Instead, each replica long-polls this small actor for the next query.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

# A replica that takes longer than this to answer gets no more queries until it has answered.
ANSWER_SECONDS = 3.0


@dataclass
class _Mailbox:
    queries: asyncio.Queue[tuple[str, asyncio.Future[Any]]] = field(default_factory=asyncio.Queue)
    answer: asyncio.Future[Any] | None = None
    # The replica's next answer is due at this monotonic time.
    due: float = math.inf


class Switchboard:
    """A Ray actor that relays queries. A query is the name of a method of `Replica`."""

    def __init__(self) -> None:
        self._mailboxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)

    async def next_query(self, replica: str, last_answer: Any) -> str:
        mailbox = self._mailboxes[replica]
        if mailbox.answer:
            mailbox.answer.set_result(last_answer)
        mailbox.answer, mailbox.due = None, math.inf
        query, mailbox.answer = await mailbox.queries.get()
        mailbox.due = time.monotonic() + ANSWER_SECONDS
        return query

    async def ask_all(self, query: str) -> dict[str, Any]:
        """Returns the answers of all replicas that respond in time."""
        if answers := self._put(query):
            await asyncio.wait(answers.values(), timeout=ANSWER_SECONDS)
        return {replica: answer.result() for replica, answer in answers.items() if answer.done()}

    async def ask_any(self, query: str) -> bool:
        """Returns at the first true answer, so that a replica which has just died causes no delay."""
        with contextlib.suppress(TimeoutError):
            for answer in asyncio.as_completed(self._put(query).values(), timeout=ANSWER_SECONDS):
                if await answer:
                    return True
        return False

    def _put(self, query: str) -> dict[str, asyncio.Future[Any]]:
        answers: dict[str, asyncio.Future[Any]] = {}
        now = time.monotonic()
        for replica, mailbox in self._mailboxes.items():
            if now < mailbox.due:
                mailbox.due = min(mailbox.due, now + ANSWER_SECONDS)
                answers[replica] = asyncio.Future()
                mailbox.queries.put_nowait((query, answers[replica]))
        return answers


async def attend(switchboard: Any, name: str, replica: object) -> None:
    """Answers queries on behalf of a replica, forever. `switchboard` is a Ray handle to the actor."""
    answer = None
    while True:
        answer = getattr(replica, await switchboard.next_query.remote(name, answer))()
