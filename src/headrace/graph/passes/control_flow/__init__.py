"""The steps of `functionalize`, which turns TF1 control flow into While and If."""
