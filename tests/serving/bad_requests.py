"""Requests that must get a 400: each a route, a body, and a part of the cause."""


def sampling(**params):
    return "/generate", {"input_ids": [1, 2, 3], "sampling_params": params}


REFUSED = [
    ("/v1/completions", {"model": "m", "prompt": ["hi", ""]}, "the prompt is empty"),
    ("/v1/completions", {"model": "m", "prompt": [5, 60000]}, "token id 60000"),
    ("/generate", {"text": ""}, "the prompt is empty"),
    ("/generate", {"input_ids": [[1], [-1]]}, "-1"),
    ("/generate", {"input_ids": [1], "lora_path": ["a"]}, "one adapter's name for each prompt"),
    ("/generate", {"input_ids": [[1], [2]], "lora_path": ["a"]}, "1 names for 2 prompts"),
    ("/generate", {"input_ids": [1], "lora_id": "a"}, "lora_id is set by the server"),
    ("/generate", {"input_ids": [1], "lora_id": ["a"]}, "lora_id is set by the server"),
    (*sampling(top_k=1.5), "1.5"),
    (*sampling(repetition_penalty=1e-45), "repetition_penalty"),
    (*sampling(temperature=1e39), "temperature"),
    (*sampling(stream_interval=0), "stream_interval"),
    (*sampling(is_normalized=True), "is_normalized"),
]
