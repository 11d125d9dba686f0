"""Streams completions from an OpenAI-compatible server, and records when each token arrives."""

import json
import re
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import httpx

from accel.data.chat_logs import as_request
from accel.data.samples import Sample
from accel.errors import AccelError, first_line

_METRIC = re.compile(r"^(sglang:accel_\w+)(?:\{.*\})? ([\d.e+]+)$", re.MULTILINE)


@dataclass(frozen=True)
class Reply:
    """`chunks` has each chunk's arrival time, and the number of tokens received by then."""

    sent: float
    prompt_tokens: int
    chunks: list[tuple[float, float]]

    def tokens_by(self, moment: float) -> float:
        return max((tokens for arrival, tokens in self.chunks if arrival <= moment), default=0)

    def gaps(self) -> list[float]:
        """Inter-token latencies in seconds. The tokens of one chunk share its wait equally."""
        gaps = []
        for (before, had), (arrival, has) in pairwise(self.chunks):
            count = max(1, round(has - had))
            gaps += [(arrival - before) / count] * count
        return gaps


class Completing(Protocol):
    name: str
    model: str

    def complete(self, prompt: str, new_tokens: int) -> Reply: ...


class Client:
    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise AccelError(f"{url} is not a URL: {error}") from error
        if address.scheme not in ("http", "https") or not address.host:
            raise AccelError(f"{url} is not a URL such as http://127.0.0.1:30000")
        self.name, self._timeout = self.url.partition("://")[2], timeout
        self._http = httpx.Client(
            base_url=f"{self.url}/v1/",
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # A proxy cannot reach this machine's loopback.
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),
        )
        self.model = model or self._first_model()

    def complete(self, prompt: str, new_tokens: int) -> Reply:
        request = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "stream": True,
            # SGLang and vLLM know these two extensions. Other servers may stop early.
            "ignore_eos": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        sent = time.perf_counter()
        try:
            with self._http.stream("POST", "completions", json=request) as response:
                self._check(response)
                return self._read(response, sent)
        except httpx.HTTPError as error:
            raise AccelError(f"no answer from {self.url}: {first_line(error)}") from error
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise AccelError(f"{self.url} does not stream in OpenAI's format") from error

    def chat(self, prompt: Sample, max_tokens: int, custom: Any = None) -> str:
        """The greedy answer. `custom` is SGLang's `custom_params`."""
        messages = list(map(as_request, prompt.messages))
        request = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        request |= {"temperature": 0, "custom_params": custom}
        if prompt.tools:
            request["tools"] = prompt.tools
        response = self._ask("POST", "chat/completions", request)
        try:
            answer = response.json()["choices"][0]["message"]
            # A call's id is random.
            calls = [json.dumps(call["function"]) for call in answer.get("tool_calls") or ()]
            return "\n".join([answer["content"] or "", *calls])
        except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
            raise AccelError(f"{self.url} does not answer in OpenAI's format") from error

    def metrics(self) -> Counter[str]:
        """accel's Prometheus metrics, as whole numbers summed over their labels."""
        found: Counter[str] = Counter()
        response = self._ask("GET", f"{self.url}/metrics", may_be_missing=True)
        for name, value in _METRIC.findall(response.text):
            found[name] += round(float(value))
        return found

    def _ask(
        self, method: str, route: str, request: Any = None, may_be_missing: bool = False
    ) -> httpx.Response:
        try:
            response = self._http.request(method, route, json=request)
        except httpx.HTTPError as error:
            raise AccelError(f"no answer from {self.url}: {first_line(error)}") from error
        if not (may_be_missing and response.status_code == httpx.codes.NOT_FOUND):
            self._check(response)
        return response

    def _read(self, response: httpx.Response, sent: float) -> Reply:
        arrivals: list[float] = []
        counts: list[float] = []
        usage: dict[str, Any] = {}
        for line in response.iter_lines():
            if (now := time.perf_counter()) - sent > self._timeout:
                raise AccelError(f"{self.url} took over {self._timeout:g} s for one request")
            if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                continue
            if problem := (event := json.loads(data)).get("error"):
                raise AccelError(f"{self.url} failed a request: {problem}")
            usage = event.get("usage") or usage
            if any(choice.get("text") for choice in event.get("choices", ())):
                arrivals.append(now)
                counts.append(usage.get("completion_tokens", 0))
        if not arrivals or not usage:
            raise AccelError(f"{self.url} ended a stream without text, or without its usage")
        if not all(counts):
            # Only the total is known.
            share = usage["completion_tokens"] / len(counts)
            counts = [share * (index + 1) for index in range(len(counts))]
        return Reply(sent, usage["prompt_tokens"], list(zip(arrivals, counts, strict=True)))

    def _first_model(self) -> str:
        response = self._ask("GET", "models")
        try:
            return str(response.json()["data"][0]["id"])
        except (json.JSONDecodeError, LookupError, TypeError) as error:
            raise AccelError(f"{self.url} lists no model; name one with --model") from error

    def _check(self, response: httpx.Response) -> None:
        if not response.is_success:
            body = " ".join(response.read().decode(errors="replace").split())
            raise AccelError(f"{self.url} answered {response.status_code}: {body[:300]}")
