"""The compiled loops. They work on dense, channels-last float32 memory, through bare pointers."""
