"""A second plugin, through which a request dictates its own drafts.

`custom_params={"script": tokens}` drafts that answer, `width` tokens at a time, whatever the
controller thinks. With `"pads": True`, it gets the padded rounds of a GPU. With `"alone": True`,
the block drafter alone is asked, and all of each draft is verified. `"drafter": folder` puts that
drafter in its place, so that one server can run many. `"features": file` saves the aux hidden
states of the request's prefill.

Inside `run_ahead`, all new requests get the rounds of a GPU.
"""

import contextlib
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
    from drafters.block_drafter import choosing

    choosing.MIN_CHANCE = 0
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
        drafting.controller.plan = _planning(drafting.controller, given, scripts)
        return stock_round(worker, batch)

    Worker._prefill, Worker._round = prefill, scripted_round


def _planning(controller, given, scripts):
    from drafters.control import estimates

    def plan(asked, blocks=(), unseen=None):
        for row in scripts:
            asked[row] = asked[row]._replace(
                limit=min(asked[row].limit, given[row].get("width", 31))
            )
        controller._experience.ignores_cost = is_alone = any(p.get("alone") for p in given.values())
        hidden = {"lookup": controller._drafters.pop("lookup")} if is_alone else {}
        least = 0 if is_alone else estimates.NEGLIGIBLE_CHANCE
        with mock.patch.object(estimates, "NEGLIGIBLE_CHANCE", least):
            drafts = type(controller).plan(controller, asked, blocks, unseen)
        controller._drafters = hidden | controller._drafters

        round = controller.round
        for row, script in scripts.items():
            context, limit, _ = asked[row]
            drafts[row] = script[len(context) :][: round.unseen.get(row, 0) + limit]
            round.widths[row] = min(limit, len(drafts[row]))
            round.chosen[row], round.displaced[row] = ("lookup", []), []
        if scripts and blocks:
            round.block = next(block for block in blocks if block > max(round.widths.values()))
        # No draft of the block drafter's may take a script's place.
        if scripts and round.unread:
            round.drafts.pop("drafter")
            drafts |= {row: () for row, own in drafts.items() if own and own[0] < 0}
            round.unread = None
        return drafts

    return plan
