"""Answer kinds. Nothing outside this folder asks which form of answer it holds."""
