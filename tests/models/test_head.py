import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from llamafactory_sp.models import head


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(head.losses, "CHUNK_TOKENS", 8)
    monkeypatch.setattr(head.losses, "FUSED_CHUNK_TOKENS", 32)
    with torch.compiler.set_stance("force_eager"):  # whole models test the compiled form
        yield


def random_inputs(tokens, dtype=torch.float64):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((tokens, 6), (50, 6), (50,))]
    return tensors, torch.randint(50, (tokens,))


@pytest.mark.parametrize(
    ("scale", "softcap", "smoothing", "is_dft"),
    [(1, None, 0, False), (0.3, None, 0.1, False), (2, 3, 0.1, False), (2, 3, 0, True)],
)
@pytest.mark.parametrize("tokens", [0, 1, 8, 29])
@pytest.mark.parametrize("path", ["summed", "per token", "any head"])
@pytest.mark.parametrize("is_fused", [False, True])
def test_loss_and_gradients_match_torch(is_fused, path, tokens, scale, softcap, smoothing, is_dft):
    tensors, targets = random_inputs(tokens)
    rule, weights = (
        head.LossRule(scale=scale, softcap=softcap, smoothing=smoothing, is_dft=is_dft, is_fused=is_fused),
        torch.randn(tokens).double(),
    )
    logits = functional.linear(*tensors) * scale
    logits = torch.tanh(logits / softcap) * softcap if softcap else logits
    theirs = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    if is_dft:
        theirs = theirs * logits.softmax(-1)[range(tokens), targets].detach()
    if path == "summed":
        ours, theirs = 3 * head.summed_loss(*tensors, targets, rule), 3 * theirs.sum()
    elif path == "per token":
        ours, theirs = head.token_losses(*tensors, targets, rule) @ weights, theirs @ weights
    else:
        ours = head.token_losses_through(
            lambda rows: functional.linear(rows, *tensors[1:]), tensors[0], targets, rule, 40
        )
        ours, theirs = ours @ weights, theirs @ weights
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, tensors), torch.autograd.grad(theirs, tensors))


@pytest.mark.parametrize("is_fused", [False, True])
def test_many_bfloat16_chunks_add_up_in_float32(is_fused):
    tensors, targets = random_inputs(8000, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = head.summed_loss(*tensors, targets, head.LossRule(is_fused=is_fused))
        at_once = functional.cross_entropy(functional.linear(*tensors), targets, reduction="sum")
    exact = functional.cross_entropy(functional.linear(*tensors), targets, reduction="sum")
    ours, theirs, truth = (torch.autograd.grad(value, tensors[1])[0] for value in (loss, at_once, exact))
    assert (ours - truth).norm() < 1.5 * (theirs - truth).norm()


@pytest.mark.parametrize(("is_fused", "chunk"), [(False, 8), (True, 32)])
def test_logits_never_exist_for_more_than_a_chunk(is_fused, chunk):
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            result = operator(*args, **kwargs or {})
            if torch.is_tensor(result) and result.ndim == 2 and result.shape[1] == 50:
                rows.append(len(result))
            return result

    tensors, targets = random_inputs(100, torch.bfloat16)
    with Watch():
        head.summed_loss(*tensors, targets, head.LossRule(is_fused=is_fused)).backward()
    assert max(rows) == chunk


@pytest.mark.parametrize("tokens", [0, 20])
def test_large_weights_do_not_overflow_float16(tokens):
    """The loss scale comes only in the backward pass, so lowering it could not mend an overflow in the head."""
    tensors, targets = random_inputs(tokens, torch.float32)
    weights = torch.linspace(-1e5, 1e5, tokens)
    with torch.autocast("cpu", torch.float16):
        ours = head.summed_loss(*tensors, targets, head.LossRule(), weights)
    theirs = functional.cross_entropy(functional.linear(*tensors), targets, reduction="none") @ weights
    gradients = [torch.autograd.grad(loss / 1e5, tensors) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=0.01, atol=0.01)
