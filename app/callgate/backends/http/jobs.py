"""`job`: the requests that submit and poll a job over HTTP, and what their responses say of it. No I/O.

A job's handle is the path and query of its status URL. It names no origin, and is only ever sent to the backend's own.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from callgate import jsonio
from callgate.backends.base import Attempt, Check, Send
from callgate.backends.http import results
from callgate.backends.http.encoding import escape, path_value, query_value
from callgate.backends.http.messages import Request, Response
from callgate.backends.http.sender import Sender
from callgate.backends.http.statuses import wait_ms
from callgate.config.template import Template
from callgate.model import Error, Job, JobState, Kind, Outcome, Progress, Refused

_ACCEPTED = 202
_RESULT_IS_ELSEWHERE = (302, 303)
_MAX_HANDLE_CHARS = 8192

MakeRequest = Callable[[dict[str, Any], Mapping[str, str]], Request]


class HttpJobs:
    """Submits and polls the jobs of one tool."""

    def __init__(
        self, sender: Sender, request: MakeRequest, path: str | None, is_done: Check | None, is_failed: Check | None
    ) -> None:
        self._sender = sender
        self._request = request
        self._path = path
        self._is_done = is_done
        self._is_failed = is_failed

    def submit(self, arguments: dict[str, Any], context: Mapping[str, str]) -> Send:
        """Raises `Refused`, also if the context lacks what the polls will need."""
        for name in Template(self._path or "").context:
            Template(f"{{context.{name}}}").fill(context, write=path_value)
        return self._sender.prepare(self._request(arguments, context), context, partial(self._read_submission, context))

    def poll(self, handle: str, context: Mapping[str, str]) -> Send:
        path, _, query = handle.partition("?")
        parts = (field.partition("=") for field in query.split("&") if field)
        fields = [(name, value if has_value else None) for name, has_value, value in parts]
        headers = {"Accept": "application/json, */*;q=0.8"}
        request = Request("GET", path, fields, headers, answering_redirects=_RESULT_IS_ELSEWHERE, is_from_root=True)
        return self._sender.prepare(request, context, partial(self._read_poll, handle))

    def _read_submission(
        self, context: Mapping[str, str], request: Request, response: Response, attempt: Attempt
    ) -> Outcome:
        outcome = results.outcome_of(request, response, attempt)
        if outcome.error or not (response.status == _ACCEPTED or self._path or self._is_done or self._is_failed):
            return outcome
        answer = jsonio.load_result(outcome.result)
        if self._is_failed and self._is_failed(answer):
            return _failed(outcome, "")
        is_finished = self._is_done(answer) if self._is_done else not self._path
        if is_finished and response.status != _ACCEPTED:  # the backend did the work at once
            return outcome
        try:
            return _running(self._handle_in(answer, request, response, context), response, answer)
        except Refused as refused:
            if response.status != _ACCEPTED and not self._is_done:  # nothing says that the work goes on
                return outcome
            message = f"The backend accepted the job, but it cannot be followed: {refused} Do not submit it again."
            return Outcome(error=Error(Kind.INTERNAL, message, True, response.status), job=Job(JobState.LOST))

    def _read_poll(self, handle: str, request: Request, response: Response, attempt: Attempt) -> Outcome:
        outcome = results.outcome_of(request, response, attempt)
        if outcome.error:
            return outcome
        if response.status not in _RESULT_IS_ELSEWHERE:
            is_read = self._is_done or self._is_failed or response.status == _ACCEPTED
            answer = jsonio.load_result(outcome.result) if is_read else None
            if self._is_failed and self._is_failed(answer):
                return _failed(outcome, handle)
            if not (self._is_done(answer) if self._is_done else response.status != _ACCEPTED):
                return _running(handle, response, answer)
        outcome.job = Job(JobState.SUCCEEDED, handle)
        return outcome

    def _handle_in(self, answer: Any, request: Request, response: Response, context: Mapping[str, str]) -> str:
        """Raises `Refused`, with the cause."""
        if self._path:
            handle = self._sender.base_path + _filled(self._path, answer if isinstance(answer, dict) else {}, context)
        else:
            # Where a backend sends both, Operation-Location has a document for `done`, and Location answers 202.
            names = ("operation-location", "location") if self._is_done else ("location", "operation-location")
            if not (location := next(filter(None, map(response.headers.get, names)), None)):
                raise Refused(Kind.INTERNAL, "its answer has no Location or Operation-Location.")
            handle = self._on_own_origin(request, location)
        if len(handle) > _MAX_HANDLE_CHARS:
            raise Refused(Kind.INTERNAL, f"its status URL is over {_MAX_HANDLE_CHARS} characters.")
        return handle

    def _on_own_origin(self, request: Request, location: str) -> str:
        with contextlib.suppress(ValueError):
            if handle := self._sender.resolve(request, location):
                return handle
        raise Refused(Kind.INTERNAL, "its status URL is not on the backend's own origin.")


def _filled(template: str, answer: dict[str, Any], context: Mapping[str, str]) -> str:
    """The backend's values are escaped, so that none can add a segment or a parameter."""
    path, _, query = template.partition("?")
    fields = (
        f"{escape(name)}={escape(Template(value).fill(context, answer, query_value))}"
        for name, value in parse_qsl(query, keep_blank_values=True)
    )
    return f"/{Template(path.lstrip('/')).fill(context, answer, path_value)}?{'&'.join(fields)}".removesuffix("?")


def _running(handle: str, response: Response, answer: Any) -> Outcome:
    fields = answer if isinstance(answer, dict) else {}
    progress = Progress.of(fields.get("progress"), fields.get("total"))
    message = fields.get("message") if isinstance(fields.get("message"), str) else None
    pause_ms = wait_ms(response.headers.get("retry-after", ""))
    return Outcome(job=Job(JobState.RUNNING, handle, pause_ms, progress, message))


def _failed(outcome: Outcome, handle: str) -> Outcome:
    error = Error(Kind.TOOL_ERROR, f"The job failed: {outcome.result.decode()}", may_have_run=True)
    return Outcome(error=error, job=Job(JobState.FAILED, handle))
