"""From the spec as it was given to the checked spec that runs."""

import secrets
import sys

from flows.options import Options
from tasks.engine.spec import Spec
from tasks.report.history import compute_spec_digest


def prepare_spec(spec: Spec, options: Options) -> tuple[Spec, str]:
    """The spec with the seed that it will use, and the digest of the spec as it was given."""
    digest = compute_spec_digest(spec.model_dump(mode="json"), options.fresh)
    if options.fresh:
        values, seed = spec.model_dump(), secrets.randbelow(2**31 - 2**10)
        if replicate_count := len(spec.variants.get("seed", ())):
            values["variants"]["seed"] = list(range(seed, seed + replicate_count))
        replaced = f" in place of the spec's {spec.seed}" * ("seed" in spec.model_fields_set)
        print(f"Fresh data: the seed is {seed}{replaced}.", file=sys.stderr)
        spec = spec.parse(values | {"seed": seed})
    options.check()
    check_spec(spec)
    return spec, digest


def check_spec(spec: Spec) -> None:
    for _, variant in spec.list_variants():
        variant.check()
