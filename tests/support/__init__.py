"""What the tests share: the accuracy test, a description of each op, odd layouts and guarded memory."""
