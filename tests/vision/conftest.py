"""timm and torchvision lie in a folder of their own, which `scripts/test` adds for these tests alone."""

from tests.support.vision import has_timm

collect_ignore_glob = [] if has_timm() else ["test_*.py"]
