"""What `kernel_check` finds. It is apart so that a client can show it without importing torch."""

from dataclasses import dataclass

COLUMNS = ("type", "kernel", ">GPU M weights/s", ">1 core", ">speed-up", ">error over CPU's", "fault")


@dataclass(frozen=True)
class KernelFigures:
    type: str
    kernel: str  # search, gptq or decode
    fault: str | None  # None if the kernel does as well as the CPU's.
    gpu_weights_per_second: float | None = None
    cpu_weights_per_second: float | None = None
    error_ratio: float | None = None  # Of squared errors. Decoding must be exact, so it has none.

    def cells(self) -> list[str]:
        gpu, cpu = self.gpu_weights_per_second, self.cpu_weights_per_second
        rates = [f"{gpu / 1e6:.1f}", f"{cpu / 1e6:.1f}", f"{gpu / cpu:.1f}"] if gpu and cpu else ["-"] * 3
        ratio = "-" if self.error_ratio is None else f"{self.error_ratio:.4f}"
        return [self.type, self.kernel, *rates, ratio, self.fault or ""]
