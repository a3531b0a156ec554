"""A `ServerHarness` for a server that runs on the fake GPU."""

from collections import Counter

from .releases import IS_CURRENT
from .server import ServerHarness

MB = 1 << 20
# Free VRAM for weights. The blocks of a wide tiny model need 15 to 40 MB.
AMPLE_VRAM, LOW_VRAM, NO_VRAM = 8192 * MB, 8 * MB, 0
UPLOADED = "sent to cuda:0"
SERIAL = "sent while nothing computes"
MAX_CONDITIONING_BYTES = MB // 8  # ComfyUI uploads the text and reference latents in each forward pass


def build_cache_patch(device="auto", dtype="default"):
    """Return a `patch` that configures 2.1's prefix cache, with the built-in node on releases that have it."""
    node_name = "QwenImage21Cache" if IS_CURRENT else "SetPrefixCacheOptions"
    return lambda graph, model: getattr(graph, node_name)(model=model, device=device, dtype=dtype)


class GpuServerHarness(ServerHarness):
    def reset_gpu(self, dynamic=True, free_vram=AMPLE_VRAM, vram_full=False, casts_fp8=True):
        """Unload all models and reconfigure the GPU. `free_vram=0` with `dynamic=False` equals --novram."""
        self.client.request("/free", {"free_memory": True})
        self.read_counters()  # ComfyUI frees its memory between prompts
        self.run_probe("configure_gpu", dynamic=dynamic, free_vram=free_vram, vram_full=vram_full, casts_fp8=casts_fp8)

    def read_counters(self):
        """Return and reset the counters: "sent to" each device, "read from files" and "operations".

        "passes" has the same counters for each forward pass, measured from the end of the previous one, and its
        "waits". Assert that there was no race between streams.
        """
        counters = self.run_probe("read_counters")
        assert counters.pop("races") == []
        return Counter(counters)

    def read_later_passes(self):
        """Return the counters of each forward pass after the first, which loads weights and fills caches."""
        passes = list(map(Counter, self.read_counters()["passes"]))
        assert len(passes) > 1
        return passes[1:]
