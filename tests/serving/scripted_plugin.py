"""A second plugin, through which a request dictates its own drafts.

`custom_params={"script": tokens}` drafts that answer, `width` tokens at a time, whatever the
controller thinks. With `"decoys": True`, each has a wrong sibling before it, where the batch takes
trees. With `"pads": True`, it gets the padded rounds of a GPU. With `"alone": True`,
the block drafter alone is asked, and all of each draft is verified. `"drafter": folder` puts that
drafter in its place, so that one server can run many. `"features": file` saves the aux hidden
states of the request's prefill, and `"drafts": file` each round's length and drafts.

With `"free": True`, all sources' drafts are verified, whatever they cost, and nothing is learnt of
their rates. Inside `run_ahead`, all new requests get the rounds of a GPU.
"""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

AHEAD = "run-ahead"


@contextlib.contextmanager
def run_ahead(server, is_wanted=True):
    mark = Path(server.process.cwd(), AHEAD)
    if is_wanted:
        mark.touch()
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def register():
    if "ACCEL_SGLANG_PLAN" not in os.environ:
        return
    import torch

    from accel.io.drafter_files import DrafterFiles
    from accel.sglang.drafts.ahead import AheadDrafting
    from accel.sglang.worker import Worker

    stock_prefill, stock_round = Worker._prefill, Worker._round

    def prefill(worker, batch):
        asked = [request.sampling_params.custom_params or {} for request in batch.reqs]
        is_marked = os.path.exists(AHEAD) or any(params.get("pads") for params in asked)
        runs_ahead = is_marked or worker.device != "cpu"
        if runs_ahead != isinstance(worker.drafting, AheadDrafting):
            worker.drafting, worker.drafter_folder = worker.new_drafting(runs_ahead), None
            worker.drafting.begin_step()
        for folder in {params["drafter"] for params in asked if "drafter" in params}:
            if folder != getattr(worker, "drafter_folder", None):
                worker.drafting.swap(worker.load_drafter(DrafterFiles.find(folder)), list)
                worker.drafter_folder = folder
        if file := asked[0].get("features"):
            with mock.patch.object(worker.drafting, "read_prompts") as reading:
                result = stock_prefill(worker, batch)
            torch.save(reading.call_args.args[-1], file)
            return result
        return stock_prefill(worker, batch)

    def scripted_round(worker, batch):
        drafting, requests = worker.drafting, {r.kv.req_pool_idx: r for r in batch.reqs}
        given = {row: r.sampling_params.custom_params or {} for row, r in requests.items()}
        scripts = {
            row: [*requests[row].origin_input_ids, *own["script"]]
            for row, own in given.items()
            if "script" in own
        }
        _dictate(drafting.controller, given, scripts)
        if not (file := next(iter(given.values())).get("drafts")):
            return stock_round(worker, batch)
        with mock.patch.object(worker, "_verify", wraps=worker._verify) as verifying:
            result = stock_round(worker, batch)
        blocks = verifying.call_args.args[1]
        with open(file, "a") as log:
            line = [int(blocks.positions[0, 0]) + 1, blocks.tokens[0, 1:].tolist()]
            log.write(json.dumps(line) + "\n")
        return result

    Worker._prefill, Worker._round = prefill, scripted_round


def _dictate(controller, given, scripts):
    from drafters.verify import Tree

    is_alone, is_free = (any(x.get(name) for x in given.values()) for name in ("alone", "free"))

    def stock(method, asked, *arguments):
        for row in scripts:
            most = given[row].get("width", 31)
            asked[row] = asked[row]._replace(limit=min(asked[row].limit, most))
        controller._experience.ignores_cost, drafters = is_alone or is_free, controller.drafters
        if is_alone or is_free:
            controller._experience.calibrations.clear()
        with contextlib.ExitStack() as stack:
            if is_alone:
                controller.drafters = {"drafter": drafters["drafter"]}
                stack.enter_context(mock.patch("drafters.control.forest.NEGLIGIBLE_CHANCE", 0))
            planned = getattr(type(controller), method)(controller, asked, *arguments)
        controller.drafters = drafters
        round = controller.round
        for row, script in scripts.items():
            context, limit, _ = asked[row]
            planned[row] = script[len(context) :][: round.unseen.get(row, 0) + limit]
            round.widths[row], round.nodes[row] = min(limit, len(planned[row])), []
        return planned, round

    def plan(asked, branches, greedy):
        trees, round = stock("plan", asked, branches and not is_alone, greedy)
        round.lead = None if scripts else round.lead
        for row in scripts:
            tree = Tree.chain(trees[row])
            if branches and given[row].get("decoys"):
                right = trees[row][: asked[row].limit // 2]
                tokens = [token for own in right for token in (own ^ 1, own)]
                tree = Tree(tokens, [slot - slot % 2 for slot in range(len(tokens))])
            trees[row], round.widths[row] = tree, len(tree.tokens)
        return trees

    def plan_blocks(asked, blocks, unseen):
        drafts, round = stock("plan_blocks", asked, blocks, unseen)
        if scripts:
            round.block = next(block for block in blocks if block > max(round.widths.values()))
        # No draft of the block drafter's may take a script's place.
        if scripts and round.unread:
            drafts |= {row: () for row, own in drafts.items() if own and own[0] < 0}
            round.unread = None
        return drafts

    controller.plan, controller.plan_blocks = plan, plan_blocks
