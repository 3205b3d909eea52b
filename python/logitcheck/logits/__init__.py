"""Measuring, judging and diagnosing two sides' logits; the training-loop monitor; and the losses."""
