"""A second plugin, through which a request dictates its own drafts.

`custom_params={"script": tokens}` drafts that answer, `width` tokens at a time, whatever the
controller thinks. With `"pads": True`, blocks are padded as on a GPU.
"""

import os


def register():
    if "ACCEL_SGLANG_PLAN" not in os.environ:
        return
    from accel.sglang.worker import Worker

    stock_round = Worker._round

    def scripted_round(worker, batch):
        controller = worker.drafting.controller
        requests = {r.kv.req_pool_idx: r for r in batch.reqs}
        given = {row: r.sampling_params.custom_params or {} for row, r in requests.items()}
        worker.pads = any(params.get("pads") for params in given.values())

        def plan(asked):
            drafts = type(controller).plan(controller, asked)
            for row, (context, limit, _) in asked.items():
                if "script" in given[row]:
                    rest = given[row]["script"][
                        len(context) - len(requests[row].origin_input_ids) :
                    ]
                    drafts[row] = rest[: min(limit, given[row].get("width", 31))]
            return drafts

        controller.plan = plan
        return stock_round(worker, batch)

    Worker._round = scripted_round
