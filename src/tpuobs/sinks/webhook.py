"""Posts each finding once to a Slack-compatible webhook."""

from __future__ import annotations

import contextlib
import html
import json
from dataclasses import asdict
from urllib.parse import urlsplit

from tpuobs.diagnosis.doctor import Diagnosis
from tpuobs.diagnosis.findings.base import Finding, keyed
from tpuobs.model import formatting, layout
from tpuobs.model.errors import DeliveryError, SettingError
from tpuobs.sinks import http_post
from tpuobs.store.cache import cache_home

_TIMEOUT_SECONDS = 10.0


class Webhook:
    """Remembers what it has posted, so that a watch can be restarted."""

    def __init__(self, url: str, run: str) -> None:
        self._url = url.strip()
        if urlsplit(self._url).scheme not in ("http", "https"):
            raise SettingError("--webhook takes a URL that begins with https:// or http://.")
        self._record = cache_home() / "posted" / layout.short_hash(f"{self._url} {run}")
        self._posted: set[str] = set()
        with contextlib.suppress(OSError):
            self._posted.update(self._record.read_text().splitlines())

    def post_new(self, diagnosis: Diagnosis) -> None:
        for key, finding in keyed(diagnosis.findings):
            if key not in self._posted:
                self._post(diagnosis.id, finding)
                self._posted.add(key)
                with contextlib.suppress(OSError):
                    self._record.parent.mkdir(parents=True, exist_ok=True)
                    self._record.write_text("\n".join(self._posted))

    def _post(self, run: str, finding: Finding) -> None:
        text = f"{run}: {finding.kind} ({finding.severity}). {finding.message} {finding.advice}"
        # Slack reads <...> as links and mentions.
        body = {"text": html.escape(text, quote=False), "mrkdwn": False, "run": run}
        content = json.dumps(body | {"finding": formatting.json_ready(asdict(finding))}).encode()
        headers = {"Content-Type": "application/json"}
        try:
            reply = http_post.post(self._url, content, headers, _TIMEOUT_SECONDS)
        except http_post.UnreachableError as error:
            raise DeliveryError(f"The webhook did not take a finding ({error}).") from None
        if not reply.is_success:
            why = f"HTTP {reply.status}"
            if reply.is_redirect:
                why += ", a redirect, which is not followed"
            raise DeliveryError(f"The webhook did not take a finding ({why}).")
