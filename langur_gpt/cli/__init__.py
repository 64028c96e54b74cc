"""The command line. `args`, `parser` and `dispatch` do not import PyTorch, so --help is fast."""
