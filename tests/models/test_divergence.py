"""The head's distillation loss and its hand-written gradients, against autograd on the definition and against TRL."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from llamafactory_sp.models import head
from llamafactory_sp.models.head import Divergence, LossRule, SoftTargets, summed_loss, token_losses_through
from tests.support.distillation import token_figures

TOKENS = 45
NUM_TOKENS = 50
RULE = LossRule(scale=0.5, softcap=3.0)
TEACHER_RULE = LossRule(scale=2.0, softcap=4.0)


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(head.losses, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(head.divergence, "PLAIN_BLOCK_TOKENS", 5)


class Heads:
    """Two heads of different widths, with hidden states for both."""

    def __init__(self, rows=NUM_TOKENS, teacher_rows=NUM_TOKENS, tokens=TOKENS):
        torch.manual_seed(0)
        self.student = nn.Linear(8, rows)
        self.teacher = nn.Linear(12, teacher_rows).requires_grad_(False)
        self.hidden = (4 * torch.randn(tokens, 8)).requires_grad_()
        self.teacher_hidden = 2 * torch.randn(tokens, 12)
        self.targets = torch.randint(NUM_TOKENS, (tokens,))
        self.weights = torch.randn(tokens)

    def ours(self, divergence, *, is_wrapped=False):
        soft_targets = SoftTargets(divergence)
        teacher = nn.Sequential(self.teacher) if is_wrapped else self.teacher
        soft_targets.record(teacher, teacher, self.teacher_hidden, TEACHER_RULE)
        if is_wrapped:
            losses = token_losses_through(self.student, self.hidden, self.targets, RULE, TOKENS, None, soft_targets)
            return (losses * self.weights).sum(), soft_targets.scored
        weight, bias = self.student.parameters()
        loss = summed_loss(self.hidden, weight, bias, self.targets, RULE, self.weights, None, soft_targets)
        return loss, soft_targets.scored

    def logits(self):
        return 3 * (self.student(self.hidden) * 0.5 / 3).tanh(), 4 * (self.teacher(self.teacher_hidden) * 2 / 4).tanh()

    def assert_equal(self, ours, expected):
        inputs = [self.hidden, *self.student.parameters()]
        results = [[loss.float(), *torch.autograd.grad(3 * loss, inputs)] for loss in (ours, expected)]
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def assert_matches_the_definition(heads, divergence, *, is_wrapped=False):
    options = {
        "distill_beta": divergence.beta,
        "distill_temperature": divergence.temperature,
        "distill_cross_entropy": divergence.cross_entropy_share,
    }
    losses, *parts = token_figures(*heads.logits(), heads.targets, options, NUM_TOKENS)
    loss, scored = heads.ours(divergence, is_wrapped=is_wrapped)
    torch.testing.assert_close(list(scored), [part.float() for part in parts])
    heads.assert_equal(loss, (losses * heads.weights).sum())


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(("temperature", "share"), [(1.0, 0.0), (1.0, 0.4), (2.5, 0.4)])
def test_the_loss_and_its_gradients_whatever_the_padding_and_the_head(beta, temperature, share):
    divergence = Divergence(num_tokens=NUM_TOKENS, beta=beta, temperature=temperature, cross_entropy_share=share)
    for rows in ((50, 50), (50, 64), (64, 56)):
        for is_wrapped in (False, True):
            assert_matches_the_definition(Heads(*rows), divergence, is_wrapped=is_wrapped)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_rank_without_targets_stays_in_the_graph(is_wrapped):
    assert_matches_the_definition(Heads(tokens=0), Divergence(num_tokens=NUM_TOKENS), is_wrapped=is_wrapped)


@pytest.mark.sweep
def test_the_compiled_form():
    divergence = Divergence(num_tokens=NUM_TOKENS, beta=0.3, temperature=2.5, cross_entropy_share=0.4)
    assert_matches_the_definition(Heads(64, 56), replace(divergence, is_fused=True))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_it_agrees_with_trl(beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    heads = Heads()
    heads.weights = torch.ones(TOKENS)
    expected, _, _ = _chunked_divergence_loss(
        heads.hidden[None],
        heads.teacher_hidden[None],
        heads.student.weight,
        heads.teacher.weight,
        torch.ones(1, TOKENS),
        beta,
        num_items_in_batch=1,
        student_lm_head_bias=heads.student.bias,
        teacher_lm_head_bias=heads.teacher.bias,
        student_logit_scale=RULE.scale,
        teacher_logit_scale=TEACHER_RULE.scale,
        student_final_logit_softcapping=RULE.softcap,
        teacher_final_logit_softcapping=TEACHER_RULE.softcap,
        temperature=2.0,
    )
    loss, _ = heads.ours(Divergence(num_tokens=NUM_TOKENS, beta=beta, temperature=2.0))
    heads.assert_equal(loss, expected)
