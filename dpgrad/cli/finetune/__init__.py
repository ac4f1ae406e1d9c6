"""`dpgrad finetune`."""
