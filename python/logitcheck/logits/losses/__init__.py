"""The divergences that trainers minimise, between logits and against a teacher's top k."""

from logitcheck.logits.losses.divergences import js_divergence, kl_divergence, total_variation

__all__ = ["js_divergence", "kl_divergence", "total_variation"]
