"""The checks that `ort-mlx doctor --full` runs. The wheel carries this file, the harness, the properties and
the cases, so none of them may need pytest."""

import functools
import tempfile
from pathlib import Path

import field_cases
import half_precision_cases
import metal_cases
import order_cases
from harness import check, on_cpu
from ort_mlx import generate
from properties import PROPERTIES, compare_seeds
from small_decoders import KINDS, Reference, assert_follows, build, drawn, load, save

SEEDS = range(10)
# The CPU provider's transforms of odd lengths lose this much, and so does Winograd's method.
METAL_TOLERANCE = 1e-4


class NoReference(Exception):
    pass


def check_case(case, tolerance, **options):
    model, feeds = case()
    try:
        on_cpu(model)
    except Exception as error:
        raise NoReference from error
    check(model, *feeds, tolerance=tolerance, **options)


def check_property(name, **options):
    if not any(compare_seeds(name, SEEDS, **options)):
        raise NoReference


def check_generation(kind, **options):
    """A batch, a rewind with speculation, and sampling."""
    reference = Reference(decoder := build(kind))
    with tempfile.TemporaryDirectory() as folder:
        model = load(save(Path(folder), decoder), **options)
    prompts = [drawn(3), drawn(40, 1), drawn(11, 2)]
    for reply, prompt in [(generate(model, it, max_tokens=len(it), logits=True), it) for it in prompts]:
        assert_follows(reply, reference, prompt, METAL_TOLERANCE)
    reply = generate(model, prompts[1], max_tokens=9, draft=model, logits=True)
    assert_follows(reply, reference, prompts[1], METAL_TOLERANCE)
    settings = {"temperature": 9, "top_k": 3, "top_p": 0.99, "seed": 0, "logits": True}
    ranks = {
        (it.logits > it.logits[it.id]).sum() for it in generate(model, prompts[0], max_tokens=60, **settings)
    }
    assert ranks == {0, 1, 2}, f"top_k=3 drew tokens of ranks {ranks}"


def cases_of(module, tolerance=None):
    found = {name: it for name, it in vars(module).items() if name.startswith("case_")}
    return {name: functools.partial(check_case, it, tolerance) for name, it in found.items()}


CASES = {
    **cases_of(field_cases),
    **cases_of(half_precision_cases),
    **cases_of(order_cases),
    **cases_of(metal_cases, METAL_TOLERANCE),
    **{f"generate, {kind} cache": functools.partial(check_generation, kind) for kind in KINDS},
}
CHECKS = {f"property {name}": functools.partial(check_property, name) for name in PROPERTIES} | CASES
