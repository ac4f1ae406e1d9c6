"""What is stored, with its history.

A checkpoint's `contents` and its files on `disk`; a report's ties to its `weights` and to `earlier` training;
and where a `pretrained` model's report lies. This file imports none of them, because the command checks a
report's weights without torch.
"""
