"""What is stored, with its history.

A checkpoint's `contents` and its files on `disk`; a report's ties to its `weights` and to `earlier` training;
and where a `pretrained` model's report lies.
"""
