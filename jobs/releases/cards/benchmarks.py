"""BENCHMARKS.md: what was measured, and how."""

from collections import defaultdict

from cluster.sizes import format_size
from jobs.policy.ladder import MEASURED_MIXES
from jobs.releases.cards.phrases import baseline_phrase, data_phrase, kl_phrase, runtime_phrase
from jobs.releases.cards.plot import Point, plot_kl_against_size
from jobs.releases.layout import PLOT
from jobs.releases.manifest import Manifest, Measurement, Reply, RuntimeRecord, VariantRecord, text_names
from jobs.releases.markdown import bullets, page, section, shortened, table, text

_MAX_REPLY_CHARACTERS = 400
_LADDER = "gguf, measured mixes"


def quality_plot(manifest: Manifest) -> bytes:
    series = defaultdict(list)
    for variant in manifest.variants:
        if quality := variant.quality:
            point = Point(variant.name, variant.size, quality.kl_mean, quality.kl_mean_error)
            series[_LADDER if variant.type in MEASURED_MIXES else variant.container].append(point)
    return plot_kl_against_size(series, manifest.name, lines=[_LADDER])


def _figures(measured: list[tuple[VariantRecord, Measurement]]) -> str:
    titles = ["Variant", ">Size", ">Mean KL", ">Median KL", ">99th percentile", ">Same top token"]
    rows = (
        [
            variant.name,
            format_size(variant.size),
            kl_phrase(quality),
            *("not given" if kl is None else f"{kl:.5f}" for kl in (quality.kl_median, quality.kl_p99)),
            f"{quality.top_token_agreement:.1%}",
            f"{quality.perplexity:.3f} ± {quality.perplexity_error:.3f}",
            f"{quality.source_perplexity:.3f}",
        ]
        for variant, quality in measured
    )
    return table([*titles, ">Perplexity", ">Source's perplexity"], rows)


def _quality(manifest: Manifest) -> list[str]:
    measured = [variant for variant in manifest.variants if variant.quality]
    unmeasured = ", ".join(variant.name for variant in manifest.variants if not variant.quality)
    absent = f"Quality was not measured for {text(unmeasured)}." if unmeasured else ""
    if not measured:
        return [absent]
    names, tables, texts = text_names(manifest.evaluations), [], []
    for number, (name, record) in enumerate(zip(names, manifest.evaluations, strict=True)):
        on_it = [(variant, variant.qualities[number]) for variant in measured]
        tables += [f"## On {text(name)}" if names[1:] else "", _figures(on_it)]
        positions = " or ".join(dict.fromkeys(f"{quality.positions:,}" for _, quality in on_it))
        which = f"Text {number + 1}" if names[1:] else "The text"
        texts.append(f"{which}: {data_phrase(record)}. Of these, {positions} positions were scored.")
    device = "cpu" if manifest.evaluation and manifest.evaluation.read_by else manifest.device
    method = [
        *texts,
        *dict.fromkeys(variant.qualities[0].method for variant in measured),
        "KL is from the source to the variant, in nats. Each ± is one standard error over positions.",
        *filter(None, [baseline_phrase(manifest.source)]),
        f"The figures compare only with others from the same text. They were computed on {device}.",
    ]
    return [
        f"![Mean KL against size, for each variant]({PLOT})",
        f"The plot is of {text(names[0])}." if names[1:] else "",
        *tables,
        absent,
        section("## Method", bullets(method)),
    ]


def _replies(replies: list[Reply]) -> str:
    titles = ["Prompt", "Reply", "Stopped", "The source's reply", ">Tokens the source ranks first"]
    rows = []
    for reply in replies:
        texts = (reply.prompt, reply.text, reply.source_text or "")
        prompt, ours, theirs = (shortened(each, _MAX_REPLY_CHARACTERS) for each in texts)
        agreement = "" if reply.source_agreement is None else f"{reply.source_agreement:.0%}"
        rows.append([prompt, ours, "yes" if reply.stopped else "no", theirs, agreement])
    used = [column for column in range(len(titles)) if column < 3 or any(row[column] for row in rows)]
    return table([titles[column] for column in used], ([row[column] for column in used] for row in rows))


def _serving(name: str, runtime: RuntimeRecord) -> str:
    rows = []
    for label, figures in ((name, runtime.serving), ("The source", runtime.source_serving)):
        if figures and runtime.kind == "served":
            memory = "not reported" if figures.memory is None else format_size(figures.memory)
            startup, speed = f"{figures.startup_seconds:.1f} s", f"{figures.tokens_per_second:.1f}"
            rows.append([label, startup, speed, memory])
    return table(["On one server", ">Start-up", ">Tokens/s", ">Memory for weights"], rows)


def _checks(variant: VariantRecord) -> str:
    rows = ([c.name, c.status + (" (required)" if c.required else ""), c.detail] for c in variant.checks)
    blocks = [table(["Check", "Result", "Detail"], rows)]
    if runtime := variant.runtime:
        blocks.append(f"Runtime: {text(runtime_phrase(runtime))}.")
        blocks += [_serving(variant.name, runtime), _replies(runtime.replies)]
    return section(f"## Checks of {text(variant.name)}", *blocks)


def benchmarks_page(manifest: Manifest) -> str:
    title = f"# Benchmarks of {text(manifest.name)}"
    return page(title, *_quality(manifest), *map(_checks, manifest.variants))
