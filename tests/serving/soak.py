"""Sends mixed requests to a tiny model's server, whose pool is too small for them.

No request may fail, and bad ones must get a 400. After each round every page must be back, and the
same prompts must get the same answers. The server's memory must stay flat.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import tiny, zoo
from tests.serving import adapters, servers, stress
from tests.serving.bad_requests import REFUSED

DEFAULT_FLAGS = "--kv int4 --recent 16 --draft lookup"
# The requests of one round. `stress` has the first six kinds.
ROUND = {"growing": 8, "shared": 44, "fresh": 24, "long": 8, "disconnect": 16, "too long": 4}
ROUND |= {"aborted": 16, "sampled": 24, "scored": 12, "grammar": 10, "chat": 10, "bad": 20}
ROUND |= {"reload": 2, "broken adapter": 2}
CLIENTS = 32
# Allocators settle in the first half. In the second, the server may grow by this many bytes.
MOST_GROWTH = 20e6


class Traffic:
    """Each kind of request that `stress` lacks is a method."""

    def __init__(self, server, folders, broken):
        self.counts, self._server, self._folders, self._broken = Counter(), server, folders, broken
        self._lock = threading.Lock()

    def send(self, kind, prompt, tokens, seed):
        chance = random.Random(seed)
        extra = {"lora_path": chance.choice(list(self._folders))}
        if kind in stress.KINDS:
            reply = stress.send(self._server, kind, prompt, tokens, extra)
        else:
            reply = getattr(self, f"_{kind.replace(' ', '_')}")(prompt, tokens, extra, chance)
        meta = reply["meta_info"] if reply else {}
        with self._lock:
            self.counts.update(
                {
                    "requests": 1,
                    "with an adapter": bool(reply and extra["lora_path"]),
                    "tokens": meta.get("completion_tokens", 0),
                    "retractions": meta.get("num_retractions", 0),
                    "prefix hits": meta.get("cached_tokens", 0) > 0,
                    "accepted drafts": meta.get("spec_num_correct_drafts", 0),
                    "aborts": kind in ("aborted", "disconnect"),
                    "refused": kind in ("bad", "too long", "broken adapter"),
                }
            )

    def answers(self):
        """One prompt's, under each adapter, from an empty cache."""
        self._server.flush()
        prompt = list(range(5, 105))
        return [
            self._server.generate(prompt, 12, {"lora_path": name})["output_ids"]
            for name in self._folders
        ]

    def _aborted(self, prompt, tokens, extra, chance):
        """It may be waiting, running, retracted or finished by then."""
        extra |= {"rid": uuid.uuid4().hex, "stream": True}
        abort = threading.Timer(
            chance.random() * 2,
            lambda: self._server.http.post("/abort_request", json={"rid": extra["rid"]}),
        )
        abort.start()
        body = servers.request(prompt, 300, extra, **stress.ENDLESS)
        response = self._server.http.post("/generate", json=body)
        abort.join()
        assert response.is_success, response.text
        last = json.loads(response.text.split("data: ")[-2])
        assert last["meta_info"]["finish_reason"]["type"] in ("abort", "length"), last

    def _sampled(self, prompt, tokens, extra, chance):
        options = {"top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "frequency_penalty": 0.3}
        chosen = dict(chance.sample(sorted(options.items()), chance.randint(0, 2)))
        extra |= {"return_logprob": chance.random() < 0.5}
        return stress.send(self._server, "", prompt, tokens, extra, temperature=0.8, **chosen)

    def _scored(self, prompt, tokens, extra, chance):
        extra |= {"return_logprob": True, "logprob_start_len": chance.randrange(len(prompt))}
        reply = stress.send(self._server, "", prompt, chance.randint(0, 8), extra)
        assert all(entry[0] <= 0 for entry in reply["meta_info"]["input_token_logprobs"][1:])
        return reply

    def _grammar(self, prompt, tokens, extra, chance):
        pattern = "(ab|cd){5}[0-9]{4}"
        reply = self._server.generate(prompt, 30, extra, regex=pattern, ignore_eos=False)
        assert re.fullmatch(pattern, reply["text"]), reply
        return reply

    def _chat(self, prompt, tokens, extra, chance):
        messages = [{"role": "user", "content": " ".join(map(str, prompt[-20:]))}]
        body = {"model": "any", "messages": messages, "max_tokens": 20, "n": 2, "stream": True}
        response = self._server.http.post("/v1/chat/completions", json=body | extra)
        assert response.is_success and response.text.rstrip().endswith("[DONE]"), response.text
        assert '"error"' not in response.text, response.text

    def _bad(self, prompt, tokens, extra, chance):
        unknown = ("/generate", {"input_ids": prompt, "lora_path": "unknown"}, "unknown")
        route, body, cause = chance.choice([*REFUSED, unknown])
        response = self._server.http.post(route, json=extra | body)
        assert response.status_code == 400 and cause in response.text, (body, response.text)

    def _reload(self, prompt, tokens, extra, chance):
        """An adapter of its own comes and goes among the others' requests."""
        if not self._broken:
            return stress.send(self._server, "", prompt, tokens, extra)
        name = uuid.uuid4().hex
        assert adapters.load(self._server, name, self._folders["attention"]).is_success
        reply = stress.send(self._server, "", prompt, tokens, {"lora_path": name})
        assert adapters.unload(self._server, name).is_success
        return reply

    def _broken_adapter(self, prompt, tokens, extra, chance):
        if not self._broken:
            return self._bad(prompt, tokens, extra, chance)
        assert adapters.load(self._server, "broken", self._broken).status_code == 400
        return None


def say(line):
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def held_bytes(server):
    """The anonymous memory of all its processes. Mapped files do not count."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in server.processes)
    return sum(int(kb) * 1024 for text in statuses for kb in re.findall(r"RssAnon:\s*(\d+)", text))


def soak(server, traffic, requests, deadline, seed):
    """Returns the server's memory after each round."""
    chance, first, memory = random.Random(seed), traffic.answers(), []
    while (left := requests - traffic.counts["requests"]) > 0:
        assert time.monotonic() < deadline, f"out of time, with {left} requests left"
        work = [(*job, chance.random()) for job in stress.jobs(chance, ROUND)[:left]]
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda job: traffic.send(*job), work))
        stress.assert_every_page_returns(server)
        assert traffic.answers() == first, "the same prompts get other answers than at the start"
        memory.append(held_bytes(server))
        say(f"{traffic.counts['requests']:6} requests, {memory[-1] / 1e6:.1f} MB")
    assert "Traceback" not in server.log, "the log has a traceback"
    return memory


def growth_of(memory):
    """Over the second half of the rounds, by the line that fits them best."""
    later = memory[(len(memory) - 1) // 2 :]
    return statistics.linear_regression(range(len(later)), later).slope * (len(later) - 1)


def parse():
    parser = argparse.ArgumentParser(
        prog="scripts/soak",
        description=__doc__,
        epilog=f"Other flags go to accel serve, in place of {DEFAULT_FLAGS}.",
        allow_abbrev=False,
    )
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--family", default="llama", help="a tiny model's name, or a model type")
    parser.add_argument("--no-lora", action="store_true")
    parser.add_argument("--minutes", type=float, default=90, help="it fails if it needs longer")
    parser.add_argument("--seed", type=int, default=0)
    given, flags = parser.parse_known_args()
    if given.requests < (least := 2 * sum(ROUND.values())):
        parser.error(f"--requests must be at least {least}, which are two rounds")
    if given.family not in (*tiny.CONFIGS, *zoo.causal_types()):
        parser.error(f"there is no family {given.family}")
    return given, " ".join(flags) or DEFAULT_FLAGS


def main():
    given, flags = parse()
    folder, started = Path(tempfile.mkdtemp(prefix="accel-soak-")), time.monotonic()
    say(f"The server's log is {folder / 'server.log'}")
    maker = tiny if given.family in tiny.CONFIGS else zoo
    source = tiny.save(maker.model(given.family), folder / "model")
    folders, broken, served = {None: None}, None, f"--admin-api-key {adapters.ADMIN_KEY}"
    if not given.no_lora:
        kinds = adapters.KINDS if given.family == "llama" else adapters.ANY_MODEL
        folders = adapters.save_all(source, folder, kinds)
        broken = adapters.changed(folders["attention"], folder / "broken", r=3)
        served = f"--max-device-loras 3 {adapters.flags(folders)}"
    flags = f"{stress.FLAGS} --context-length 1024 {served} {flags}"
    with servers.running((*servers.ACCEL_SERVE, source), flags, folder) as server:
        traffic = Traffic(adapters.as_admin(server), folders, broken)
        memory = soak(server, traffic, given.requests, started + 60 * given.minutes, given.seed)
    counts, growth = traffic.counts, growth_of(memory)
    say(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    say(f"{time.monotonic() - started:.0f} s; {growth / 1e6:+.1f} MB in the second half")
    wanted = ["retractions", "prefix hits", *["accepted drafts"] * ("--draft" in flags)]
    if missing := [name for name in wanted if not counts[name]]:
        sys.exit(f"FAILED: the traffic caused no {missing[0]}")
    if growth > MOST_GROWTH:
        sys.exit(f"FAILED: the server grew by more than {MOST_GROWTH / 1e6:.0f} MB")
    say("Passed.")


if __name__ == "__main__":
    main()
