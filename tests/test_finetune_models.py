"""Real models learn as they do with PEFT, from the same first weights and batches."""

import json
import re

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import CORPUS, assert_same, on_mlx
from made_up_tasks import order, orders, topics, write
from onnx import numpy_helper
from ort_mlx.cli.sources import locate
from ort_mlx.training._settings import Settings
from ort_mlx.training._trainer import Trainer
from small_decoders import Reference
from tuning import OnCpu, finetune

pytestmark = pytest.mark.full


def tuned(model, records, held, folder, monkeypatch, **settings):
    """Our losses, the first values by name, and the examples of each step and of the validation."""
    seen, compute = {"batches": [], "held": None}, Trainer.step
    mean_loss = Trainer.mean_loss

    def step(self, state, examples):
        seen.setdefault("first", self.adapter.unpacked(self.adapter.first_values(0)))
        seen["batches"] += self.batches(state.step, examples)
        return compute(self, state, examples)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(
        Trainer, "mean_loss", lambda self, state, it: seen.update(held=it) or mean_loss(self, state, it)
    )
    data, validation = write(folder / "data", records), write(folder / "held", held)
    return finetune(model, data, folder / "out", validation=validation, **settings), seen


def assert_follows_peft(losses, net, loss_of, seen, settings):
    import torch

    weights, theirs = [it for it in net.parameters() if it.requires_grad], {}
    optimizer = torch.optim.AdamW(weights, weight_decay=0)
    for step, batch in enumerate([*seen["batches"], None]):
        if step in losses.validation:
            theirs[step] = loss_of(seen["held"]).item()
        if batch:
            optimizer.param_groups[0]["lr"] = Settings(**settings).rate(step)
            optimizer.zero_grad()
            loss_of(batch).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
    print("step, ours, PEFT's:", *(f"{n} {losses.validation[n]:.4f} {it:.4f};" for n, it in theirs.items()))
    assert losses.validation == pytest.approx(theirs, 0.05) and theirs[settings["steps"]] < theirs[0] / 4


def with_lora(net, targets, first_of):
    """`first_of` gives our matrix for a module's name. Modules that get the same one share it."""
    import peft
    import torch

    net, shared = (
        peft.inject_adapter_in_model(peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets), net),
        {},
    )
    for name, it in net.named_modules():
        if isinstance(it, peft.tuners.lora.LoraLayer):
            first = first_of(name)
            it.lora_A.default.weight = shared.setdefault(id(first), torch.nn.Parameter(torch.tensor(first.T)))
    return net.eval()


def table(rows, filler=0):
    import torch

    return torch.tensor([it + [filler] * (max(map(len, rows)) - len(it)) for it in rows])


def dequantized(model):
    stored, matrices = {it.name: numpy_helper.to_array(it) for it in model.graph.initializer}, {}
    for node in (it for it in model.graph.node if it.op_type == "MatMulNBits"):
        packed, scales = (stored[it] for it in node.input[1:3])
        levels = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:2], -1).astype("f4") - 8
        matrices[node.input[1]] = (levels * scales.reshape(len(packed), -1, 1)).reshape(len(packed), -1)
    return matrices


def test_smollm2_in_4_bits_learns_a_format(tmp_path, monkeypatch):
    import torch
    import transformers

    settings = {"steps": 12, "learning_rate": 1e-3, "batch_size": 2, "eval_every": 3}
    losses, seen = tuned(
        CORPUS / "smollm2-int4", orders()[4:], orders()[:4], tmp_path, monkeypatch, **settings
    )
    net = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"
    )
    matrices = dequantized(onnx.load(CORPUS / "smollm2-int4/model.onnx"))

    def ours(name):
        """The builder joins the three products of attention."""
        return re.sub(r"\.[qkv]_proj", ".qkv_proj", name.replace("self_attn", "attn")) + ".MatMul.weight_Q4"

    for name, it in net.named_modules():
        if isinstance(it, torch.nn.Linear):
            first = {"k_proj": 576, "v_proj": 768}.get(name.rpartition(".")[2], 0)
            it.weight.data = torch.tensor(matrices[ours(name)][first : first + it.out_features])
    net = with_lora(net, "all-linear", lambda name: seen["first"][f"{ours(name)}.lora_A"])

    def loss_of(batch):
        texts = [it.texts[0] for it in batch]
        labels = [[token if mark else -100 for token, mark in zip(it.tokens, it.marks)] for it in texts]
        return net(table([it.tokens for it in texts]), labels=table(labels, -100)).loss

    assert_follows_peft(losses, net, loss_of, seen, settings)

    # Its accuracy_level lets the CPU provider round activations to 8 bits, which would hide a difference.
    exact = onnx.load(tmp_path / "out/adaptable/model.onnx")
    for it in (it for node in exact.graph.node for it in node.attribute if it.name == "accuracy_level"):
        it.i = 0
    tokens, fused = seen["held"][0].texts[0].tokens[:-3], ort_mlx.load_model(tmp_path / "out/fused")
    want = Reference(OnCpu(exact.SerializeToString(), tmp_path / "out/adapter.onnx_adapter")).logits(tokens)
    got = next(ort_mlx.generate(fused, tokens, max_tokens=1, logits=True)).logits
    print(f"logits differ from the CPU provider's by {np.abs(got - want).max() / np.abs(want).max():.1e}")
    assert_same([got], [want.astype("f4")], 1e-4)
    unseen = order("Ada", 7, "cups")
    reply = ort_mlx.generate(fused, [{"role": "user", "content": unseen["prompt"]}], max_tokens=4)
    assert unseen["completion"].startswith(text := reply.text()) and text.startswith("ORDER")


def test_minilm_learns_topics(tmp_path, monkeypatch):
    import torch
    import transformers

    settings = {"steps": 24, "learning_rate": 1e-3, "batch_size": 8, "eval_every": 6}
    folder, held = locate("Xenova/all-MiniLM-L6-v2").folder, topics()[:24]
    losses, seen = tuned(folder, topics()[24:], held, tmp_path, monkeypatch, **settings)
    weights = {
        it.name: it.input[1] for it in onnx.load(folder / "onnx/model.onnx").graph.node if it.input[1:]
    }

    def first_of(name):
        path = re.sub(r"/(\d)", r".\1", name.replace(".", "/"))
        return seen["first"][weights[f"/{path}/MatMul"] + ".lora_A"]

    net = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
    )
    net = with_lora(net, "all-linear", first_of)
    net.head = torch.nn.Linear(384, 3)
    for it in net.head.parameters():
        it.data.zero_()

    def loss_of(batch):
        mask = (tokens := table([it.texts[0].tokens for it in batch])) > 0
        pooled = (net(tokens, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.nn.functional.cross_entropy(net.head(pooled), torch.tensor([it.value for it in batch]))

    assert_follows_peft(losses, net, loss_of, seen, settings)
    tokens = table([it.texts[0].tokens for it in seen["held"]]).numpy()
    feed = {"input_ids": tokens, "attention_mask": (tokens > 0).astype("i8"), "token_type_ids": tokens * 0}
    [want] = OnCpu(tmp_path / "out/adaptable/model.onnx", tmp_path / "out/adapter.onnx_adapter").run(
        ["logits"], feed
    )
    [got] = on_mlx(onnx.load(tmp_path / "out/fused/model.onnx")).run(["logits"], feed)
    print(f"logits differ from the CPU provider's by {np.abs(got - want).max() / np.abs(want).max():.1e}")
    assert_same(
        [got, *ort.InferenceSession(tmp_path / "out/fused/model.onnx").run(["logits"], feed)],
        [want] * 2,
        1e-4,
    )
    labels = json.loads((tmp_path / "out/fused/config.json").read_text())["id2label"]
    assert np.mean([labels[str(n)] == it["label"] for n, it in zip(want.argmax(1), held)]) >= 0.9
