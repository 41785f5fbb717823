"""`filter_jit`: compiling functions of any pytrees."""
