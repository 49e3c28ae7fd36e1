import os
from dataclasses import asdict
from functools import cache

import pytest
from hypothesis import settings

settings.register_profile("icj", derandomize=True, deadline=None, database=None)
settings.load_profile("icj")


@pytest.fixture(autouse=True, scope="session")
def _isolated_session(tmp_path_factory):
    """No test, nor any fixture of wider scope, may reach the user's workspace or servers."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PREFECT", "MLFLOW", "ICJ"))]:
            patch.delenv(name)
        patch.setenv("ICJ_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home(_isolated_session, tmp_path_factory, monkeypatch):
    """An empty workspace for each test."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("ICJ_HOME", str(path))
    return path


@pytest.fixture(scope="session")
def create_pretrained_checkpoint(tmp_path_factory):
    """Save a small random network: "tabicl", or a TabPFN architecture. Skips if not installed."""

    @cache
    def create_checkpoint(architecture):
        import torch

        pytest.importorskip(architecture.partition("_")[0])
        torch.manual_seed(0)
        create = _create_tabicl if architecture == "tabicl" else _create_tabpfn
        network, contents = create(architecture)
        # Many weights start at zero, which would disconnect the queries from the context.
        for parameter in network.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        state = network.state_dict() | contents.pop("state_dict", {})
        path = tmp_path_factory.mktemp("pretrained") / "random.ckpt"
        torch.save({"state_dict": state, **contents}, path)
        return path

    return create_checkpoint


def _create_tabicl(architecture):
    from tabicl._model.tabicl import TabICL

    config = {"max_classes": 0, "num_quantiles": 99, "embed_dim": 16, "col_num_inds": 4}
    for stage in ("col", "row", "icl"):
        config |= {f"{stage}_num_blocks": 1, f"{stage}_nhead": 2}
    return TabICL(**config), {"config": config}


def _create_tabpfn(architecture):
    import torch
    from tabpfn.architectures import ARCHITECTURES
    from tabpfn.constants import ModelVersion
    from tabpfn.inference_config import InferenceConfig

    settings = {"max_num_classes": 0, "num_buckets": 40, "nlayers": 2}
    if is_version_3 := architecture.startswith("tabpfn_v3"):
        settings |= {"embed_dim": 16, "icl_num_heads": 2, "dist_embed_num_inducing_points": 4}
        for stage in ("dist_embed", "feat_agg"):
            settings |= {f"{stage}_num_blocks": 1, f"{stage}_num_heads": 2}
    else:
        settings |= {"emsize": 16, "nhead": 2}
    config, _ = ARCHITECTURES[architecture].parse_config(settings)
    version = ModelVersion.V2 if architecture == "tabpfn_v2" else ModelVersion.V2_5
    inference_config = asdict(InferenceConfig.get_default("regression", version))
    # Quantiles are sensitive to rounding in nearly empty buckets, which a temperature prevents.
    inference_config |= {"SOFTMAX_TEMPERATURE": 4.0, "ENABLE_GPU_PREPROCESSING": is_version_3}
    criterion = {"borders": torch.linspace(-4, 4, 41), "losses_per_bucket": torch.zeros(40)}
    return ARCHITECTURES[architecture].get_architecture(config), {
        "architecture_name": architecture,
        "config": asdict(config),
        "inference_config": inference_config,
        "state_dict": {f"criterion.{name}": value for name, value in criterion.items()},
    }
