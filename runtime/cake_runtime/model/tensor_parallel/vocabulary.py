"""An embedding or LM head of which each rank holds the rows of some tokens."""

from torch import Tensor
from torch.nn import functional

from cake_runtime.model.matrix import Matrix
from cake_runtime.model.tensor_parallel.group import Group


class VocabularyShard(Matrix):
    """Acts as the whole matrix. A rank gives zeros for the others' tokens, so each sum is exact."""

    def __init__(self, matrix: Matrix, tokens: range, vocabulary: int, group: Group) -> None:
        super().__init__()
        self.matrix = matrix
        self._tokens, self._vocabulary, self._group = tokens, vocabulary, group

    def forward(self, inputs: Tensor) -> Tensor:
        return self.all_logits(self.matrix(inputs))

    def all_logits(self, own: Tensor) -> Tensor:
        others = self._tokens.start, self._vocabulary - self._tokens.stop
        return self._group.all_reduce(functional.pad(own, others))

    def rows(self, indices: Tensor) -> Tensor:
        wanted = indices - self._tokens.start
        held = wanted.clamp(0, len(self._tokens) - 1)
        rows = self.matrix.rows(held).masked_fill_((held != wanted)[..., None], 0)
        return self._group.all_reduce(rows)
