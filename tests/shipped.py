"""The checks that `ort-mlx doctor --full` runs. The wheel carries this file, the harness, the properties and
the cases, so none of them may need pytest."""

import functools

import field_cases
import half_precision_cases
import metal_cases
import order_cases
from harness import check, on_cpu
from properties import PROPERTIES, compare_seeds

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


def cases_of(module, tolerance=None):
    found = {name: it for name, it in vars(module).items() if name.startswith("case_")}
    return {name: functools.partial(check_case, it, tolerance) for name, it in found.items()}


CASES = {
    **cases_of(field_cases),
    **cases_of(half_precision_cases),
    **cases_of(order_cases),
    **cases_of(metal_cases, METAL_TOLERANCE),
}
CHECKS = {f"property {name}": functools.partial(check_property, name) for name in PROPERTIES} | CASES
