"""The CPU back end: a schedule becomes LLVM IR, then machine code on the threads of torch."""
