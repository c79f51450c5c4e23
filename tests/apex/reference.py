"""Apex's formulas in float64, written without any of halfstep."""

import math

import torch

from tests.support.compare import assert_close


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def layer_norm(input, weight=None, bias=None, eps=1e-5, *, centered=True):
    """The output over the last dimension, each row's mean, and its reciprocal deviation."""
    mean = input.mean(-1, keepdim=True)
    deviation = input - mean if centered else input
    invvar = (deviation.square().mean(-1, keepdim=True) + eps).rsqrt()
    output = deviation * invvar * (1 if weight is None else weight)
    return output + (0 if bias is None else bias), mean.flatten(), invvar.flatten()


def cross_entropy(logits, labels, smoothing, padding):
    log_probabilities = logits - logits.logsumexp(1, keepdim=True)
    chosen = log_probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    losses = -(1 - smoothing) * chosen - smoothing * log_probabilities.mean(1)
    return losses * (labels != padding)


class Adam:
    """The later FusedAdam, for one tensor."""

    def __init__(
        self,
        weight,
        lr,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.0,
        bias_correction=True,
        **more,
    ):
        self.p = exact(weight)
        self.m, self.v, self.t = torch.zeros_like(self.p), torch.zeros_like(self.p), 0
        self.lr, self.betas, self.eps, self.wd = lr, betas, eps, weight_decay
        self.bias_correction, self.more = bias_correction, more

    def advance(self, grad):
        """Update the moments, and return the bias corrections."""
        b1, b2 = self.betas
        self.t += 1
        terms = b1 * self.m, (1 - b1 if self.more.get("grad_averaging", True) else 1) * grad
        self.m, self.m_terms = sum(terms), max(term.abs().max() for term in terms)
        self.v = b2 * self.v + (1 - b2) * grad * grad
        return (1 - b1**self.t, 1 - b2**self.t) if self.bias_correction else (1, 1)

    def direction(self, grad):
        decay = self.wd * self.p
        if not self.more.get("adam_w_mode", True):
            grad, decay = grad + decay, 0
        c1, c2 = self.advance(grad)
        return self.m / c1 / ((self.v / c2).sqrt() + self.eps) + decay

    def step(self, grad):
        self.p = self.p - self.lr * self.direction(exact(grad))

    def check(self, weight, state=None):
        assert_close(weight, self.p)
        if state is not None:
            assert_close(state["exp_avg"], self.m, terms=self.m_terms)
            assert_close(state["exp_avg_sq"], self.v)


class Adam2019(Adam):
    def step(self, grad):
        c1, c2 = self.advance(exact(grad))
        inside = self.more.get("eps_inside_sqrt")
        root = (self.v + self.eps).sqrt() if inside else self.v.sqrt() + self.eps
        self.p = self.p - self.lr * math.sqrt(c2) / c1 * (self.m / root + self.wd * self.p)


class Lamb(Adam):
    def step(self, grad):
        update, ratio = self.direction(exact(grad)), 1
        if (self.wd or self.more.get("use_nvlamb")) and self.p.any() and update.any():
            ratio = self.p.norm() / update.norm()
        self.p = self.p - self.lr * ratio * update


def total_norm(grads):
    return math.sqrt(sum(exact(grad).square().sum().item() for grad in grads))


def clipped(grads, max_norm, eps=0.0):
    divisor = max(1, (total_norm(grads) + eps) / max_norm) if max_norm else 1
    return [exact(grad) / divisor for grad in grads]


class Adagrad:
    def __init__(self, weight, lr, eps, weight_decay, decoupled):
        self.p, self.h = exact(weight), torch.zeros_like(exact(weight))
        self.lr, self.eps, self.wd, self.decoupled = lr, eps, weight_decay, decoupled

    def step(self, grad):
        decay = self.wd * self.p
        grad = exact(grad) + (0 if self.decoupled else decay)
        self.h = self.h + grad * grad
        change = grad / (self.h.sqrt() + self.eps) + (decay if self.decoupled else 0)
        self.p = self.p - self.lr * change


class NovoGrad:
    def __init__(self, weight, lr, betas, eps, weight_decay, **more):
        self.p, self.m, self.t = exact(weight), torch.zeros_like(exact(weight)), 0
        self.lr, self.betas, self.eps, self.wd, self.more = lr, betas, eps, weight_decay, more
        self.n = 0.0 if more.get("init_zero") else None

    def step(self, grad):
        grad, (b1, b2), more = exact(grad), self.betas, self.more
        self.t += 1
        by_maximum = more.get("norm_type") == 0
        norm = (grad.abs().max() if by_maximum else grad.norm()).item()
        n = norm if self.n is None else self.n
        self.n = b2 * n + (1 - b2) * norm if by_maximum else (b2 * n**2 + (1 - b2) * norm**2) ** 0.5
        c1, c2 = (1 - b1**self.t, 1 - b2**self.t) if more.get("bias_correction", True) else (1, 1)
        divisor = self.n / math.sqrt(c2) + self.eps
        share = 1 - b1 if more.get("grad_averaging", True) else 1
        if more.get("reg_inside_moment"):
            self.m = b1 * self.m + share * (grad / divisor + self.wd * self.p)
            self.p = self.p - self.lr * self.m / c1
        else:
            self.m = b1 * self.m + share * grad
            self.p = self.p - self.lr * (self.m / c1 / divisor + self.wd * self.p)
