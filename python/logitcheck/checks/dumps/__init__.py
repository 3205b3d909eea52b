"""Comparing two directories of dumps. SGLang's "baseline" is our expected, and its "target" our actual.

`check.py` has the stages in order: `read` lists the files, `pairing` groups them into bundles, `layout`
turns a bundle into two tensors of one shape, `judging` compares those, `causes` explains a failure, `review`
finds what was not seen, and `output` reports it all.
"""
