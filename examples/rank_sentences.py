"""Rank sentences by their similarity to a query, with all-MiniLM-L6-v2 running on MLX.

    rank_sentences.py [QUERY [SENTENCE...]]

Needs `pip install 'tokenizers<1' huggingface_hub`.
"""

import collections
import sys

import numpy as np
import onnxruntime as ort
import ort_mlx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I cook an egg?"
SENTENCES = [
    "The morning train to the coast was late again.",
    "Simmer it for seven minutes if you like the yolk soft.",
    "Our quarterly revenue rose by twelve percent.",
    "An omelette needs butter and a hot pan.",
    "A small brown dog is chasing a ball across the park.",
]


def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
    """The tokenizer's file has it pad and cut each text to 128 tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    rows = [tokenizer.encode(text) for text in texts]
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}


def embed(session: ort.InferenceSession, feed: dict[str, np.ndarray]) -> np.ndarray:
    totals = (session.run(None, feed)[0] * feed["attention_mask"][..., None]).sum(1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def placement(session: ort.InferenceSession) -> str:
    parts = collections.defaultdict(list)
    for part in session.get_provider_graph_assignment_info():
        parts[part.ep_name].append(len(part.get_nodes()))
    on_mlx, on_cpu = parts[ort_mlx.get_ep_name()], sum(parts["CPUExecutionProvider"])
    return f"{sum(on_mlx)} nodes on MLX in {len(on_mlx)} partition(s), {on_cpu} on the CPU provider"


def main() -> None:
    query, *sentences = sys.argv[1:] or [QUERY]
    sentences = sentences or SENTENCES
    model, feed = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenize([query, *sentences])

    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort_mlx.session(model, options)
    embeddings = embed(session, feed)
    reference = embed(ort.InferenceSession(model, providers=["CPUExecutionProvider"]), feed)

    print(query)
    for similarity, sentence in sorted(zip(embeddings[1:] @ embeddings[0], sentences), reverse=True):
        print(f"  {similarity:6.3f}  {sentence}")
    print(f"device: {ort_mlx.get_device()}")
    print(f"placement: {placement(session)}")
    print(f"largest difference from the CPU provider: {np.abs(embeddings - reference).max():.1e}")


if __name__ == "__main__":
    main()
