"""What a model runner sets up, in this order: its kernels, its weights, and then its pool in what is left."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ringattn.attention.backends.choice import choose_kernel, choose_sparse_kernel
from ringattn.attention.backends.contract import Kernel, SparseAttend
from ringattn.attention.backends.paged import PagedKernel
from ringattn.attention.backends.paged_choice import choose_paged_kernel
from ringattn.config.options import format_size, parse_size
from ringattn.distributed import devices
from ringattn.distributed.control import Control
from ringattn.distributed.mesh import Mesh
from ringattn.engine.sizing import Sizing
from ringattn.errors import InputError
from ringattn.kv_cache.pool import PagePool, PageShape, empty_pages
from ringattn.models.decoder import Decoder
from ringattn.models.loader import Loader, random_weights
from ringattn.models.parallel import Groups
from ringattn.models.weights import Weights, tensor_shapes
from ringattn.ops.encoding import Encoding
from ringattn.ops.pointwise import Pointwise, pointwise_for


class Kernels(NamedTuple):
    dense: Kernel
    paged: PagedKernel
    sparse: SparseAttend | None
    pointwise: Pointwise
    encoding: Encoding


class Startup:
    """All ranks call each method together, and any one's InputError is raised on all."""

    def __init__(
        self, sizing: Sizing, mesh: Mesh, control: Control, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._sizing, self._mesh, self._control = sizing, mesh, control
        self._device, self._dtype = device, dtype
        first_head = mesh.tensor.rank * sizing.local.kv_heads
        kv_heads = range(first_head, first_head + sizing.local.kv_heads)
        self._page_shape = PageShape(
            sizing.arch.layers, sizing.chunking.block_size, kv_heads, sizing.arch.head_dim
        )

    def choose_kernels(self) -> Kernels:
        """Each has proven itself against its reference."""
        options, arch, device, dtype = self._sizing.options, self._sizing.local, self._device, self._dtype
        shape = arch.heads, arch.kv_heads, arch.head_dim
        with self._control.together(), devices.on_out_of_memory(self._weights_do_not_fit):
            pointwise = pointwise_for(device, dtype)
            encoding = Encoding(dtype, self._sizing.quantized, pointwise)
            dense = choose_kernel(options.attention_backend, device, dtype, *shape)
            like = empty_pages(2, self._page_shape, encoding, device)
            paged = choose_paged_kernel(like, encoding, arch.heads, arch.head_dim)
            sparse = (
                choose_sparse_kernel(device, dtype, *shape, self._page_shape.page_size)
                if options.sparse
                else None
            )
        return Kernels(dense, paged, sparse, pointwise, encoding)

    def load_decoder(
        self, loader: Loader, pointwise: Pointwise, on_layer: Callable[[int, int], None]
    ) -> Decoder:
        arch, group = self._sizing.arch, self._mesh.tensor
        opener = random_weights if self._sizing.options.load_format == "dummy" else loader.open_weights
        with self._control.together(), devices.on_out_of_memory(self._weights_do_not_fit):
            weights = Weights(
                arch, opener(tensor_shapes(arch), self._device), self._dtype, group.rank, group.size
            )
            decoder = Decoder(arch, weights, pointwise, Groups(group, self._mesh.ring), on_layer)
        return decoder

    def reserve_pool(self, encoding: Encoding) -> PagePool:
        """As many pages as every rank can hold, once the communicators have taken their memory."""
        if self._device.type == "cuda":
            self._mesh.connect(self._device)
        budgets = zip(*self._control.all_gather(self._budgets()), strict=True)
        resident, offloaded = (min(budget) // self._sizing.page_bytes for budget in budgets)

        def does_not_fit() -> InputError:
            size = format_size((resident + offloaded) * self._sizing.page_bytes)
            flags = "--kv-cache-memory or --kv-offload-memory" if offloaded else "--kv-cache-memory"
            return InputError(
                f"Out of memory for {size} of KV cache, which is reserved at the start. Lower {flags}."
            )

        with self._control.together(), devices.on_out_of_memory(does_not_fit):
            pool = PagePool(
                self._page_shape, encoding, self._device, resident, offloaded, self._sizing.parcel
            )
        return pool

    def _budgets(self) -> tuple[int, int]:
        """This rank's bytes for KV, on its device and in host memory."""
        options = self._sizing.options
        if options.kv_cache_memory is None:
            on_device = self._sizing.kv_budget(devices.free_memory(self._device, self._mesh.ranks_on_device))
        else:
            on_device = parse_size(options.kv_cache_memory)
        if not options.kv_offload or options.kv_offload_memory is not None:
            return on_device, parse_size(options.kv_offload_memory or 0)
        on_host = devices.free_memory(torch.device("cpu"), self._mesh.ranks_on_host)
        return on_device, max(0, on_host - on_device) if self._device.type == "cpu" else on_host

    def _weights_do_not_fit(self) -> InputError:
        return InputError(
            f"Out of memory on {self._device} for {format_size(self._sizing.weight_bytes)} of weights. "
            "Free the device, or use --tensor-parallel, a 16-bit --dtype or a smaller model."
        )
