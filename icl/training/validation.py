"""A network's errors on fixed data that it was not trained on."""

from collections.abc import Mapping

import torch

from icl.networks import Network
from icl.priors import Prior

VALIDATION_SEED = 2**40 + 1
MAX_CONSTANT_RATIO = 0.95
"""Above this `constant_ratio`, a network is no better than a constant, within sampling error."""


class UntrainedModelWarning(UserWarning):
    """A network predicts no better than a constant. Its intervals are valid, but wide."""


@torch.no_grad()
def validate(network: Network, prior: Prior, dataset_count: int) -> dict[str, float]:
    """The 90% quantile of the absolute error with up to 100 context rows, and two ratios of it.

    `error_ratio` is to that of the noise, so it approximates an interval's width over the true
    interval's. `constant_ratio` is to that of predicting the context's median label.
    """
    context = min(100, network.config.max_context)
    generator = torch.Generator(network.device).manual_seed(VALIDATION_SEED)
    errors = []
    for _ in range(dataset_count // 8):
        x, y, signal = prior.sample(8, context + 50, generator)
        predictions = (
            network.predict(x[:, :context], y[:, :context], x[:, context:]),
            signal[:, context:],
            y[:, :context].quantile(0.5, dim=1, keepdim=True),
        )
        errors.append(torch.stack([(y[:, context:] - p).abs().float() for p in predictions]))
    error, *baselines = torch.cat(errors, 1).flatten(1).quantile(0.9, dim=1).tolist()
    names = ("error_ratio", "constant_ratio")
    ratios = {name: error / value for name, value in zip(names, baselines, strict=True) if value}
    return {"error_q90": error, **ratios}


def describe_failure(validation: Mapping[str, float]) -> str | None:
    """A sentence for the user if `validation` shows that nothing was learned."""
    if (ratio := validation.get("constant_ratio", 0)) <= MAX_CONSTANT_RATIO:
        return None
    return (
        f"The trained model is no better than a constant prediction: its error is {ratio:.2f} "
        "times that of the context's median label. Raise recipe.steps, or change "
        "recipe.learning_rate."
    )
