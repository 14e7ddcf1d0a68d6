"""A listed batch, whose results reach the caller as they come, each once however often the batch is sent."""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from callgate.client.exchange import Exchange, Gateway
from callgate.client.following import Following
from callgate.client.results import Json, Result

_PROVISIONAL = {"outcome_unknown", "cancelled"}
"""A lost worker's calls are answered so, and a resend may yet do better. Only `done` tells."""
_WITHDRAWN = {"arguments": "withdrawn: its failure was already reported"}


class BatchExchange(Following):
    def __init__(
        self,
        gateway: Gateway,
        context: Mapping[str, str],
        calls: Iterable[Mapping[str, Any]],
        key: str | None,
        options: Json,
    ) -> None:
        super().__init__(gateway, "/v1/batches", context, key, options)
        self.fresh: deque[Result] = deque()
        """Final results that the caller has yet to see."""
        self._final: dict[int, Result] = {}
        self._calls = [{"id": str(index), **call} for index, call in enumerate(calls)]

    @property
    def results(self) -> list[Result]:
        return [self._final[index] for index in sorted(self._final)]

    def goes_on(self, has_stepped: bool) -> bool:
        """A stream that was broken by an earlier exception must not pass for one that has ended."""
        if not has_stepped and not self.is_over:
            raise self._unreachable("this batch's stream was given up")
        return has_stepped

    def cancellation(self) -> Exchange:
        return Exchange(self._gateway, "POST", f"/v1/batches/{self.batch_id}/cancel")

    def _post(self, options: Json) -> Json:
        # A failure frees its key, so a resend would run a call that the caller believes has failed. With unreadable
        # arguments it fails again instead, and still takes down the calls that depend on it.
        failed = {index for index, result in self._final.items() if result.error}
        calls = [call | _WITHDRAWN if index in failed else call for index, call in enumerate(self._calls)]
        request = self._request("POST", "/v1/batches", headers=self._headers | {"Content-Type": "application/json"})
        return request | {"content": json.dumps({"calls": calls, **options}, separators=(",", ":"))}

    def _answered(self, result: Result) -> None:
        if not (result.error and result.error.kind in _PROVISIONAL):
            self._deliver(result)

    def _ended(self) -> None:
        for result in self._results.values():
            self._deliver(result)

    def _deliver(self, result: Result) -> None:
        if result.index not in self._final:
            self._final[result.index] = result
            self.fresh.append(result)
