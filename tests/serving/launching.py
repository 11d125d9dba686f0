"""Resolves command lines as the launcher does, in one process and without a server."""

import json

from tests.commands.running import in_subprocess
from tests.serving import servers


def outcomes(lines, words, folder):
    """`lines` maps names to a model and its flags, in which `words` are replaced.

    Each outcome has an `error`, or the resolved `settings`.
    """
    cases = {
        name: ["--model-path", *(str(words.get(word, word)) for word in line.split())]
        for name, line in lines.items()
    }
    script = ("-m", "tests.serving.launcher_cases", json.dumps(cases), folder / "found.json")
    result = in_subprocess(servers.BIN / "python", *script, env=servers.environment())
    assert result.code == 0, result.err[-4000:]
    return json.loads((folder / "found.json").read_text())
