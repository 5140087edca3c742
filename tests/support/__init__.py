"""What the tests share: eager references, the accuracy test, a description of each op, odd layouts, guarded memory."""
