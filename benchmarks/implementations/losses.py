import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import kernel, right, trained, wrong


def logits_and_labels():
    labels = torch.randint(500, (400,))
    labels[-1] = -100
    return *trained(torch.randn(400, 500) * 2), labels


def two_logits():
    return trained(torch.randn(64, 300), torch.randn(64, 300))


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def smoothed(logits, labels):
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def divergence(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True)


def token_losses(logits, labels):
    wide = logits.float()
    return (wide.logsumexp(-1) - wide.gather(1, labels.clamp(min=0)[:, None])[:, 0]) * (labels >= 0)


@right(cross_entropy, logits_and_labels)
def cross_entropy_by_hand(logits, labels):
    return token_losses(logits, labels).sum() / (labels >= 0).sum()


@right(cross_entropy, logits_and_labels)
def cross_entropy_in_chunks(logits, labels):
    chunks = zip(logits.chunk(4), labels.chunk(4), strict=True)
    return sum(F.cross_entropy(part.float(), wanted, reduction="sum") for part, wanted in chunks) / (labels >= 0).sum()


@wrong(cross_entropy, logits_and_labels)
def cross_entropy_that_counts_padding(logits, labels):
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    return losses.mean()  # wrong


@wrong(cross_entropy, logits_and_labels)
def cross_entropy_as_a_mean_of_means(logits, labels):
    chunks = zip(logits.chunk(4), labels.chunk(4), strict=True)
    means = [F.cross_entropy(part.float(), wanted) for part, wanted in chunks]  # wrong
    return torch.stack(means).mean()


@right(smoothed, logits_and_labels)
def smoothing_by_hand(logits, labels):
    uniform = -logits.float().log_softmax(-1).mean(-1) * (labels >= 0)
    return (0.9 * token_losses(logits, labels) + 0.1 * uniform).sum() / (labels >= 0).sum()


@wrong(smoothed, logits_and_labels)
def smoothing_over_one_class_fewer(logits, labels):
    totals = -logits.float().log_softmax(-1).sum(-1)
    uniform = totals / 499 * (labels >= 0)  # wrong
    return (0.9 * token_losses(logits, labels) + 0.1 * uniform).sum() / (labels >= 0).sum()


@right(divergence, two_logits)
def divergence_by_hand(student, teacher):
    mine, theirs = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return (theirs.exp() * (theirs - mine)).sum(-1).mean().to(student.dtype)


@wrong(divergence, two_logits)
def divergence_with_an_epsilon(student, teacher):
    mine, theirs = student.float().softmax(-1), teacher.float().softmax(-1)
    mine = mine + 1e-6  # wrong
    return (theirs * (theirs.log() - mine.log())).sum(-1).mean().to(student.dtype)


@kernel
def cross_entropy_kernel(logits: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    wide, counted = logits.float(), (labels >= 0)[:, None]
    totals, picked = wide[:, :classes].logsumexp(-1, keepdim=True), F.one_hot(labels.clamp(min=0), wide.shape[1])
    loss = ((totals - wide) * picked * counted).sum() / counted.sum()
    return loss, (((wide - totals).exp() - picked) * counted / counted.sum()).to(logits.dtype)


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, logits, loss, gradient):
        context.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(context, grad):
        return context.saved_tensors[0] * grad, None, None


@right(cross_entropy, logits_and_labels)
def fused_cross_entropy(logits, labels):
    return WithGradient.apply(logits, *cross_entropy_kernel(logits.detach(), labels, 500))


@wrong(cross_entropy, logits_and_labels)
def fused_cross_entropy_that_drops_a_class(logits, labels):
    return WithGradient.apply(logits, *cross_entropy_kernel(logits.detach(), labels, 499))  # wrong
