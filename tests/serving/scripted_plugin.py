"""A second plugin, through which a request dictates its own drafts.

`custom_params={"script": tokens}` drafts that answer, `width` tokens at a time, whatever the
controller thinks. With `"pads": True`, blocks are padded as on a GPU. With `"alone": True`, the
block drafter alone is asked, and all of each draft is verified. `"drafter": folder` puts that
drafter in its place, so that one server can run many.
"""

import os


def register():
    if "ACCEL_SGLANG_PLAN" not in os.environ:
        return
    from accel.io.drafter_files import DrafterFiles
    from accel.runtime import draft_sources
    from accel.sglang import aux_hidden
    from accel.sglang.worker import Worker
    from drafters.block_drafter import choosing
    from drafters.control import estimates

    choosing.MIN_CHANCE = 0
    stock_prefill = Worker._prefill

    def prefill(worker, batch):
        asked = (request.sampling_params.custom_params or {} for request in batch.reqs)
        for folder in {params["drafter"] for params in asked if "drafter" in params}:
            if folder != getattr(worker, "drafter_folder", None):
                tables = aux_hidden.tables(worker.model_runner.model)
                source = draft_sources.load_drafter(DrafterFiles.find(folder), *tables)
                worker.drafting.controller.swap(draft_sources.DRAFTER, source)
                worker.drafter_folder = folder
        return stock_prefill(worker, batch)

    stock_round, negligible = Worker._round, estimates.NEGLIGIBLE_CHANCE

    def scripted_round(worker, batch):
        controller = worker.drafting.controller
        requests = {r.kv.req_pool_idx: r for r in batch.reqs}
        given = {row: r.sampling_params.custom_params or {} for row, r in requests.items()}
        worker.pads = any(params.get("pads") for params in given.values())

        def plan(asked):
            is_alone = any(params.get("alone") for params in given.values())
            controller._experience.ignores_cost = is_alone
            estimates.NEGLIGIBLE_CHANCE = 0 if is_alone else negligible
            hidden = {"lookup": controller._drafters.pop("lookup")} if is_alone else {}
            drafts = type(controller).plan(controller, asked)
            controller._drafters = hidden | controller._drafters
            for row, (context, limit, _) in asked.items():
                if "script" in given[row]:
                    rest = given[row]["script"][
                        len(context) - len(requests[row].origin_input_ids) :
                    ]
                    drafts[row] = rest[: min(limit, given[row].get("width", 31))]
            return drafts

        controller.plan = plan
        return stock_round(worker, batch)

    Worker._prefill, Worker._round = prefill, scripted_round
