"""A script: runs checkpoints in stock transformers, and saves their logits beside them."""

import sys
from pathlib import Path

import torch
import transformers

# Importing any of these now fails.
sys.modules |= dict.fromkeys(("accel", "quant", "kvcache", "drafters"))
ids, *folders = map(Path, sys.argv[1:])
for folder in folders:
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        has_images = hasattr(config, "vision_config")
        auto = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
        model, report = getattr(transformers, auto).from_pretrained(
            folder, output_loading_info=True
        )
        with torch.no_grad():
            model(torch.load(ids)[:, :1])
            # The weights are now dense. They keep their values, and the arithmetic gets exact.
            logits = torch.nn.Module.float(model)(torch.load(ids)).logits
        tables = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        problems = {key: sorted(map(str, found)) for key, found in report.items() if found}
        result = {"logits": logits, "is_tied": tables[0] is tables[1], "problems": problems}
    except Exception as error:
        result = {"problems": repr(error)}
    torch.save(result, folder.with_suffix(".pt"))
