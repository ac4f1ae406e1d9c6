"""What is stored, with its history.

A checkpoint's `contents` and its files on `disk`. A report's ties to its `weights` and to `earlier` training,
and where a `pretrained` model's report lies. How a history is `carried` along torch's and Hugging Face's
`roads`, and what their `folders` and their model `card` get.

This file imports none of them, because the command checks a report's weights without torch.
"""
