"""Printing figures beside their targets."""

import statistics


def heading(text):
    print(f"\n{text}", flush=True)


def show(label, figure, remark=""):
    print(f"  {label:<62}{figure:>12}  {remark}".rstrip(), flush=True)


def judge(label, values, *, at_least=None, at_most=None, unit="x"):
    """Show the median of the rounds' `values`, and return whether it meets the target."""
    median = statistics.median(values)
    is_met = median >= at_least if at_most is None else median <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    spread = f"; {len(values)} rounds, {min(values):.2f} to {max(values):.2f}" if len(values) > 1 else ""
    show(label, f"{median:.2f} {unit}", f"{'met' if is_met else 'MISSED'} ({target}{spread})")
    return is_met
