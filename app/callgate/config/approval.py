"""`approval_webhook`: where requests for approval and their decisions are posted."""

import base64
from typing import Annotated

from pydantic import AfterValidator, Field

from callgate.config import addresses
from callgate.config.policy import Section

_PREFIX = "whsec_"


def _decoded(secret: str) -> bytes | None:
    try:
        text = secret.removeprefix(_PREFIX).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return None


def _usable(secret: str) -> str:
    if not secret or secret != secret.strip():
        raise ValueError("is empty, or starts or ends with white space. Check its variable")
    if secret.startswith(_PREFIX) and not _decoded(secret):
        raise ValueError(f"has no base64 after `{_PREFIX}`. Make one with: echo {_PREFIX}$(openssl rand -base64 32)")
    return secret


class WebhookConfig(Section):
    url: Annotated[str, AfterValidator(addresses.http_url), Field(repr=False)]
    secret: Annotated[str, AfterValidator(_usable), Field(repr=False)]

    @property
    def is_standard_secret(self) -> bool:
        """Whether the libraries for Standard Webhooks can read it: base64, with or without its prefix."""
        return bool(_decoded(self.secret))

    @property
    def signing_key(self) -> bytes:
        return _decoded(self.secret) or self.secret.encode()
