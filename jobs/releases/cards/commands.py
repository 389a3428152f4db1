"""The shell commands that serve a variant, from the release's folder."""

import posixpath
import shlex
from collections.abc import Sequence

from jobs.releases.manifest import Manifest, VariantRecord


def _llama_cpp(variant: VariantRecord, flags: Sequence[str]) -> list[str]:
    projectors = [f.path for f in variant.side_files if posixpath.basename(f.path).startswith("mmproj")]
    projector = ["--mmproj", projectors[0]] if projectors else []
    return [shlex.join(["llama-server", "--model", variant.files[0].path, *projector, *flags])]


def _vllm(manifest: Manifest, variant: VariantRecord) -> list[str]:
    runtime, asked = variant.runtime, manifest.recipe.get("vllm") or {}
    plugins = (runtime and runtime.plugins) or asked.get("plugins") or []
    flags = [str(flag) for flag in (runtime and runtime.serve_flags) or asked.get("serve_flags") or []]
    wheels = [f"./{f.path}" for f in [*manifest.files, *variant.side_files] if f.path.endswith(".whl")]
    names = ",".join(map(str, plugins))
    # By default vLLM listens on every interface.
    host = [] if any(flag.split("=")[0] == "--host" for flag in flags) else ["--host", "127.0.0.1"]
    folder = posixpath.dirname(variant.files[0].path)
    serve = shlex.join(["vllm", "serve", f"./{folder}" if folder else ".", *host, *flags])
    install = [shlex.join(["pip", "install", "--no-deps", *wheels])] if wheels else []
    return [*install, f"VLLM_PLUGINS={shlex.quote(names)} {serve}" if names else serve]


def serve_commands(manifest: Manifest, variant: VariantRecord) -> list[str]:
    if variant.container == "gguf":
        return _llama_cpp(variant, variant.runtime.serve_flags if variant.runtime else [])
    return _vllm(manifest, variant)
