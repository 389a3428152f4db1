import pytest
import torch

from quantfleet_kernels.metrics import compare_logits


@pytest.mark.parametrize("slice_width", [7, 100, 1000])
@pytest.mark.parametrize("offset", [0, -120])
def test_streamed_comparison_equals_the_textbook_one(slice_width, offset):
    generator = torch.Generator().manual_seed(0)
    reference = 4 * torch.randn(50, 300, generator=generator) + offset
    logits = torch.stack([reference, reference + torch.randn(50, 300, generator=generator)])
    targets = torch.randint(300, (50,), generator=generator)

    result = compare_logits(logits.split(slice_width, dim=-1), targets)

    p, q = logits.double().log_softmax(-1)
    torch.testing.assert_close(result.kl, (p.exp() * (p - q)).sum(-1), atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(result.reference_loss, -p[range(50), targets], atol=1e-5, rtol=1e-6)
    torch.testing.assert_close(result.candidate_loss, -q[range(50), targets], atol=1e-5, rtol=1e-6)
    assert result.same_top.tolist() == (p.argmax(-1) == q.argmax(-1)).tolist()
    assert 0 < result.same_top.mean() < 1
