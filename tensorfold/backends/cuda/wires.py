"""Gathers of columns between GPUs. Pieces cross padded to the widest, so that one collective carries them."""

from typing import Protocol

import numpy as np
import torch

from tensorfold._kernels import Exchange
from tensorfold.backends.cuda.gpu import Gpu
from tensorfold.backends.cuda.kernels.rowwise import join_pieces
from tensorfold.backends.interface import Bounds


class Wire(Protocol):
    rank: int
    ranks: int
    fits_in_graphs: bool

    def all_gather(self, piece: torch.Tensor, pieces: torch.Tensor) -> None:
        """Both are flat bytes, and every rank's piece has the same size."""


class DistributedWire:
    """Through torch.distributed's default group."""

    def __init__(self) -> None:
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self.fits_in_graphs = torch.distributed.get_backend() == "nccl"

    def all_gather(self, piece: torch.Tensor, pieces: torch.Tensor) -> None:
        torch.distributed.all_gather_into_tensor(pieces, piece)


class HostWire:
    """Through host memory, with a wait at each gather. It is slow, but it lets ranks share a GPU."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self.rank, self.ranks = exchange, exchange.rank, exchange.ranks
        self.fits_in_graphs = exchange.ranks == 1  # a lone rank never gathers

    def all_gather(self, piece: torch.Tensor, pieces: torch.Tensor) -> None:
        self._exchange.start(piece.cpu().numpy().tobytes())
        self._exchange.wait()
        arrived = bytearray().join(self._exchange.piece(rank, len(piece)) for rank in range(self.ranks))
        pieces.copy_(torch.frombuffer(arrived, dtype=torch.uint8))


class Gather:
    """Joins the ranks' columns of one sharded dimension."""

    def __init__(self, gpu: Gpu, wire: Wire, bounds: Bounds) -> None:
        self._wire = wire
        self._bounds = gpu.upload(np.array(bounds, np.int32))
        self.piece_width = max(1, int(np.diff(bounds).max()))

    def __call__(self, piece: torch.Tensor, pieces: torch.Tensor, out: torch.Tensor) -> None:
        """`pieces` is flat scratch space for every rank's rows, each `piece_width` wide."""
        rows, width = piece.shape
        pieces = pieces[: self._wire.ranks * rows * self.piece_width].view(self._wire.ranks, rows, self.piece_width)
        own = pieces[self._wire.rank]  # NCCL gathers in place
        own[:, :width].copy_(piece)
        self._wire.all_gather(own.view(-1).view(torch.uint8), pieces.view(-1).view(torch.uint8))
        join_pieces(pieces, self._bounds, out)
