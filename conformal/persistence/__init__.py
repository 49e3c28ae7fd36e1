"""Saved models: versioned, self-contained, and free of pickle.

docs/reference/saved-models.md has the format.
"""

from conformal.persistence.archive import MODEL_FILE, load_model, read_manifest, save_model
from conformal.persistence.trust import UntrustedTypesError

__all__ = ["MODEL_FILE", "UntrustedTypesError", "load_model", "read_manifest", "save_model"]
