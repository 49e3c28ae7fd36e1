"""The settings of the `table` architecture."""

from dataclasses import dataclass, fields

from icl.networks.block import require_whole_heads
from icl.options import require_sizes


@dataclass(frozen=True)
class TableConfig:
    """`dim` and `max_context` bound the columns and context rows, in training and afterwards."""

    dim: int
    max_context: int = 2048
    cell_width: int = 64
    cell_heads: int = 2
    row_width: int = 192
    row_heads: int = 3
    pooled_width: int = 32
    """The size of the vector that each cell contributes to its row."""
    stages: int = 4
    """Each stage is one cell layer followed by `row_layers` row layers."""
    row_layers: int = 2

    def __post_init__(self) -> None:
        require_sizes(self, *(field.name for field in fields(self)))
        require_whole_heads(self.cell_width, self.cell_heads)
        require_whole_heads(self.row_width, self.row_heads)
