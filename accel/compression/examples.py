"""Text with the model's own predictions, for the stages that learn what it will say."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence

from accel.compression.job import Job
from accel.data import built_in, corpus, prompts
from accel.probe.configs import text_config
from drafters.train.examples import Example

ANSWER_TOKENS = 160


def examples_for(
    job: Job, most: int, seconds: float, label: str, layer_ids: Sequence[int] = ()
) -> Iterator[tuple[Example, bool]]:
    """The data's finished texts, then answers to its prompts, then to built-in ones.

    Each comes with whether it is from the data. They end at about `most` tokens or `seconds`.
    """
    vocabulary = text_config(job.checkpoint.config).vocab_size
    host, tokenizer, done = job.host, job.checkpoint.tokenizer, 0
    started, limit = time.perf_counter(), min(corpus.SEQUENCE_TOKENS, host.context)

    def is_over(more: int = 0) -> bool:
        share = max((done + more) / most, (time.perf_counter() - started) / seconds)
        job.progress(label, min(99, int(100 * share)), 100)
        return share >= 1 and done + more > 0

    length = min(ANSWER_TOKENS, limit // 2)
    finished, questions = corpus.choose(tokenizer, job.samples, limit, length, most, True)
    for ids in itertools.takewhile(lambda _: not is_over(), finished):
        yield (example := host.read(ids, 1, layer_ids)), True
        done += len(example.teacher_ids)
    if tokenizer:
        own = (prompts.encode_prompt(tokenizer, text) for text in built_in.prompts(0))
    else:
        own = (prompts.arbitrary_ids(8, vocabulary, 8 * index) for index in itertools.count())
    for source in (questions, own):
        waiting = (ids[length - limit :] for ids in source)
        while not is_over():
            rows = min(host.batch_size(2 * length), math.ceil((most - done) / length))
            if not (batch := [*itertools.islice(waiting, rows)]):
                break
            for example in host.answer(batch, length, done, is_over, layer_ids):
                yield example, source is questions
                done += len(example.teacher_ids)
    job.progress(label, 100, 100)
