"""Asks the source what it thinks of a runtime's replies. It reads them, so it need not fit in memory."""

import numpy as np

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.outputs import Context, Ref
from workers.data.windows import unpack_array
from workers.stages.passes import Hidden, ModelOutput, running


class Opinion(Value):
    gaps: list[float]  # For each token, how many nats the source prefers its own first choice by.
    would_stop: bool  # Somewhere in the reply, the source more likely than not ends it.


class Opinions(Value):
    replies: list[Opinion]


class JudgeReplies(ModelOutput):
    stage = "verify"

    tokens: Blob  # A window for each prompt and its reply.
    spans: tuple[tuple[int, int], ...]  # Where each reply lies in it.
    head_inputs: Ref
    stop_ids: tuple[int, ...]

    def make(self, context: Context) -> Opinions:
        import torch
        from scipy.special import softmax

        tokens = unpack_array(context.blobs.get(self.tokens))
        with running(self.network, self.weights, context) as runner:
            windows = runner.load(context.load(self.head_inputs, Hidden).windows)
            hidden = [
                each[start - 1 : end - 1] for each, (start, end) in zip(windows, self.spans, strict=True)
            ]
            everything = np.hstack(list(runner.logit_slices(torch.cat(hidden))))
        by_reply = np.split(everything, np.cumsum([end - start for start, end in self.spans])[:-1])
        opinions = []
        for logits, window, (start, end) in zip(by_reply, tokens, self.spans, strict=True):
            gaps = logits.max(axis=1) - logits[np.arange(len(logits)), window[start:end]]
            stopping = softmax(logits, axis=1)[:, list(self.stop_ids)].sum(axis=1)
            opinions.append(Opinion(gaps=gaps.tolist(), would_stop=bool((stopping > 0.5).any())))
        return Opinions(replies=opinions)
