"""The GPU back end: a schedule becomes Triton source. Only `toolchain` imports Triton itself."""
