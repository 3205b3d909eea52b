"""Comparing two directories of tensor dumps.

`pipeline` runs the stages in order: `index` lists the files, `match` groups them into bundles, and for
each bundle `unshard`, `align` and `diff` lead to a verdict. `result`, `text` and `pictures` report.
"""
