"""What was found on a GPU node. `doctor --gpu --json` prints these."""

from cluster.documents import Value
from jobs.releases.gates import not_run, verdict
from jobs.releases.manifest import Check
from workers.kernel_figures import KernelFigures

_KL_TOLERANCE = 0.25  # Devices choose different codes, and a tiny model averages few of them.


class JobRun(Value):
    seconds: float
    task_seconds: dict[str, float]  # By stage.
    gpu_tasks: int
    kl_mean: dict[str, float | None]  # By variant.


class JobFigures(Value):
    gpu: JobRun | None = None
    cpu: JobRun | None = None
    error: str | None = None

    @property
    def fault(self) -> str | None:
        if not (self.gpu and self.cpu):
            return self.error
        if not self.gpu.gpu_tasks:
            return "No task ran on the GPU."
        for variant, expected in self.cpu.kl_mean.items():
            found = self.gpu.kl_mean[variant]
            if found is None or expected is None or not abs(found - expected) <= _KL_TOLERANCE * expected:
                return f"The KL of {variant} is {found} on the GPU, and {expected} on the CPU."
        return None


class NodeReport(Value):
    node: str
    gpu: str | None = None  # Its model.
    error: str | None = None  # Why nothing could be tried.
    kernels: list[KernelFigures] = []
    job: JobFigures = JobFigures()

    def checks(self) -> list[Check]:
        kernels, job = f"kernels on {self.node}", f"tiny job on {self.node}"
        if self.error:
            return [verdict(kernels, False, self.error), not_run(job, "It needs a GPU that works.")]
        return [self._kernel_check(kernels), self._job_check(job)]

    def _kernel_check(self, name: str) -> Check:
        if wrong := [each for each in self.kernels if each.fault]:
            first = f"First is the {wrong[0].kernel} of {wrong[0].type}. {wrong[0].fault}"
            return verdict(name, False, f"{len(wrong)} of {len(self.kernels)} fail on {self.gpu}. {first}")
        return verdict(name, True, f"All {len(self.kernels)} do as well on {self.gpu} as on the CPU.")

    def _job_check(self, name: str) -> Check:
        gpu, cpu = self.job.gpu, self.job.cpu
        if self.job.fault or not (gpu and cpu):
            return verdict(name, False, self.job.fault or "It did not run.")
        times = f"{gpu.seconds:.1f} s with {gpu.gpu_tasks} GPU tasks, and {cpu.seconds:.1f} s on the CPU"
        return verdict(name, True, f"{times}. Their KL agrees.")


class ClusterReport(Value):
    nodes: list[NodeReport]
